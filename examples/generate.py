"""Continues a prompt with a Hugging Face model whose experts run on Turnout."""

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from turnout.integrations.transformers import register


def main(
    prompt: str = "The capital of France is",
    model_id: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    tokens: int = 32,
) -> None:
    register()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(model_id, experts_implementation="turnout", device_map=device)
    tokenizer = AutoTokenizer.from_pretrained(model_id)

    output = model.generate(**tokenizer(prompt, return_tensors="pt").to(device), max_new_tokens=tokens)
    print(tokenizer.decode(output[0], skip_special_tokens=True))


if __name__ == "__main__":
    typer.run(main)
