"""Whole jobs of TRL, with nothing of ours but `register` and the model."""

import copy

import datasets
import peft
import pytest
import torch
import transformers
import trl

from support.adapters import WORDS, assert_differs, assert_gives, logits, lora_config, on_turnout, pair, tokenizer
from support.tiny_models import build, save_quantized
from turnout.integrations.transformers import quantize_experts, register

register()
TEXTS = datasets.Dataset.from_dict({"text": [" ".join(WORDS[start : start + 12]) for start in range(3, 11)]})


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def arguments(kind, folder, steps, **changes):
    usual = {"learning_rate": 0.01, "per_device_train_batch_size": 4, "logging_steps": 1, "bf16": False}
    return kind(str(folder), max_steps=steps, use_cpu=True, report_to=[], disable_tqdm=True, **usual | changes)


def sft(model, config, folder, steps=4, resume=None, **changes):
    settings = arguments(trl.SFTConfig, folder, steps, **changes)
    trainer = trl.SFTTrainer(model, settings, train_dataset=TEXTS, processing_class=tokenizer(), peft_config=config)
    trainer.train(resume_from_checkpoint=resume)
    trainer.model.eval()
    return trainer, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("format", [None, "int4"])
def test_sft_saves_resumes_and_merges(tmp_path, format):
    ours, dense = pair(format=format)
    whole, losses = sft(copy.deepcopy(ours), lora_config(), tmp_path / "whole", save_steps=2)
    expected = logits(whole.model)
    resumed, again = sft(ours, lora_config(), tmp_path / "resumed", resume=str(tmp_path / "whole/checkpoint-2"))
    assert len(losses) == 4 and again == pytest.approx(losses, rel=1e-5)
    assert sft(copy.deepcopy(dense), lora_config(), tmp_path / "stock")[1] == pytest.approx(losses, rel=1e-4)

    resumed.save_model(tmp_path / "adapter")
    assert_differs(dense, expected)
    assert_gives(peft.PeftModel.from_pretrained(on_turnout(dense), tmp_path / "adapter").merge_and_unload(), expected)


@pytest.mark.parametrize("start", ["peft_config", "a trained adapter"])
def test_dpos_reference_does_not_move(tmp_path, start):
    model, config = pair(format="mxfp4")[0], lora_config(target_modules=[])
    if start != "peft_config":
        model, config = peft.get_peft_model(model, lora_config(target_modules=[], init_lora_weights=False)), None
    rows = {"prompt": ["w3 w4 w5"] * 4, "chosen": [" w6 w7 w8"] * 4, "rejected": [" w9 w10 w11"] * 4}
    trainer = trl.DPOTrainer(
        model,
        args=arguments(trl.DPOConfig, tmp_path, 3, beta=1.0, save_strategy="no"),
        train_dataset=datasets.Dataset.from_dict(rows),
        processing_class=tokenizer(),
        peft_config=config,
    )
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "logps/chosen" in entry]
    references = [entry["logps/chosen"] - entry["rewards/chosen"] for entry in steps]
    assert references == pytest.approx([steps[0]["logps/chosen"]] * 3, abs=1e-4)
    assert steps[-1]["rewards/margins"] > 0.1


def test_grpos_reference_is_the_model_without_the_adapter(tmp_path):
    settings = {"beta": 0.1, "num_generations": 2, "max_completion_length": 4, "save_strategy": "no"}
    trainer = trl.GRPOTrainer(
        pair(format="int4")[0],
        reward_funcs=lambda completions, **_: [float(len(each) % 5) for each in completions],
        args=arguments(trl.GRPOConfig, tmp_path, 3, **settings),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["w3 w4"] * 8}),
        processing_class=tokenizer(),
        peft_config=lora_config(target_modules=[]),
    )
    trainer.train()
    divergences = [entry["kl"] for entry in trainer.state.log_history if "kl" in entry]
    assert divergences[0] < 1e-6 < divergences[-1]


def test_granite_learns_over_int4(tmp_path):
    model = on_turnout(build("granitemoe"))
    quantize_experts(model, "int4")
    _, losses = sft(model, lora_config(target_modules=[]), tmp_path, 6, bf16=True)
    assert losses[-1] < losses[0] - 0.3


def test_the_usual_gpt_oss_recipe_trains_mxfp4_experts_and_reloads_whole(tmp_path):
    dense = save_quantized(tmp_path / "model", "gpt_oss", "mxfp4")

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", experts_implementation="turnout")

    targets = ["1.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"]
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", target_parameters=targets)
    trainer, losses = sft(load(), config, tmp_path / "run")
    assert losses[-1] < losses[0] - 0.3
    factors = [each for name, each in trainer.model.named_parameters() if "experts" in name and "lora_B" in name]
    assert len(factors) == 2 and all(each.any() for each in factors)

    trainer.save_model(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(load(), tmp_path / "adapter")
    assert torch.equal(logits(again), logits(trainer.model))
    assert_gives(again.float(), logits(peft.PeftModel.from_pretrained(dense, tmp_path / "adapter")))
