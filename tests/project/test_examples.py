"""The scripts in examples/ run, on a tiny model."""

import re
import runpy
from pathlib import Path

import pytest
from safetensors.torch import load_file

from support.adapters import WORDS, tokenizer
from support.tiny_models import build

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    build("granitemoe").save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)

    def run(script, *arguments):
        monkeypatch.setattr("sys.argv", [script, "--model-id", str(tmp_path / "model"), *map(str, arguments)])
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_generate(run):
    words = run("generate.py", "--prompt", "w5 w6", "--tokens", 3).split()
    assert words[:2] == ["w5", "w6"] and len(words) == 5


def test_finetune_lora(run, tmp_path):
    (tmp_path / "text").write_text(" ".join(WORDS[3:30]))
    printed = run("finetune_lora.py", tmp_path / "text", tmp_path / "adapter", "--steps", 5, "--learning-rate", 0.01)
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", printed)]
    assert len(losses) == 5 and losses[-1] < losses[0] - 0.3
    factors = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert sum("experts" in name and bool(each.any()) for name, each in factors.items()) == 8
