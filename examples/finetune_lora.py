"""Fine-tunes a Hugging Face model on a text file, with LoRA beside experts that are frozen at 4 bits."""

from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import turnout
from turnout.integrations.transformers import quantize_experts, register


def main(
    text: Path,
    adapter: Path,
    model_id: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    steps: int = 100,
    length: int = 512,
    rank: int = 16,
    learning_rate: float = 2e-4,
) -> None:
    if adapter.exists():
        raise typer.BadParameter(f"{adapter} exists already")
    register()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = AutoTokenizer.from_pretrained(model_id)(text.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    if ids.shape[1] < 2:
        raise typer.BadParameter(f"{text} holds too little text")

    model = AutoModelForCausalLM.from_pretrained(model_id, experts_implementation="turnout", device_map=device)
    if not getattr(model, "is_quantized", False):  # gpt-oss comes at 4 bits
        quantize_experts(model, "mxfp4")
    turnout.nn.add_lora(model, rank)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=learning_rate)

    model.train()
    for step in range(steps):
        start = int(torch.randint(max(ids.shape[1] - length, 0) + 1, ()))
        batch = ids[:, start : start + length].to(device)
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")
    turnout.nn.save_lora(model, adapter)


if __name__ == "__main__":
    typer.run(main)
