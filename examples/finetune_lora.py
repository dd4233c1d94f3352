"""Fine-tunes a Hugging Face model with TRL on the paragraphs of a text file. LoRA runs beside 4-bit experts."""

from pathlib import Path

import torch
import typer
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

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
    if not text.is_file():
        raise typer.BadParameter(f"{text} is not a file")
    paragraphs = [each for each in text.read_text(encoding="utf-8-sig").split("\n\n") if each.strip()]
    if not paragraphs:
        raise typer.BadParameter(f"{text} holds no text")

    register()
    model = AutoModelForCausalLM.from_pretrained(
        model_id, experts_implementation="turnout", device_map="cuda" if torch.cuda.is_available() else "cpu"
    )
    if not getattr(model, "is_quantized", False):  # gpt-oss comes at 4 bits
        quantize_experts(model, "mxfp4")

    trainer = SFTTrainer(
        model,
        SFTConfig(
            str(adapter),
            max_steps=steps,
            max_length=length,
            learning_rate=learning_rate,
            logging_steps=1,
            use_cpu=not torch.cuda.is_available(),
        ),
        train_dataset=Dataset.from_dict({"text": paragraphs}),
        processing_class=AutoTokenizer.from_pretrained(model_id),
        peft_config=LoraConfig(
            r=rank,
            lora_alpha=rank,
            target_modules="all-linear",
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        ),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    typer.run(main)
