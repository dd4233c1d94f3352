"""Writes `record/` from a checkout of a release. Run it only to move the promise of compatibility to another release.

git worktree add ../release 2aaa0af
rm -r tests/release/record && PYTHONPATH=../release/src:tests python -m release.make_record
"""

import json
import pkgutil
import re
from pathlib import Path

import torch
import transformers
from release import interface, models
from safetensors.torch import save_file

import turnout

RECORD = Path(__file__).parent / "record"
CHECKOUT = Path(turnout.__file__).parents[2]
TOKENS = 6


def record_interface():
    names = {name: interface.describe(pkgutil.resolve_name(name)) for name in interface.public_names()}
    document = {"names": names, "commands": interface.commands(), "presets": interface.presets()}
    (RECORD / "interface.json").write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def record_examples():
    (RECORD / "examples").mkdir()
    for page in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")):
        if blocks := re.findall(r"^```py(?:thon)?\n.*?^```\n", page.read_text(encoding="utf-8"), re.M | re.S):
            (RECORD / "examples" / page.name).write_text("\n".join(blocks), encoding="utf-8")


def record_files():
    torch.manual_seed(0)
    inputs = {
        "x": torch.randn(TOKENS, 64),
        "token_ids": torch.arange(TOKENS),
        "expert_ids": torch.rand(TOKENS, models.EXPERTS).topk(2).indices,
        "weights": torch.rand(TOKENS, 2),
    }
    outputs = {}
    for name in models.PLAIN | models.ADAPTED:
        model, folder = models.build(name, seed=0), RECORD / "stored" / name
        folder.mkdir(parents=True)
        for tensor in model.state_dict().values():
            if tensor.itemsize > 1 and not tensor.any():  # LoRA's b and some biases, whose loss would not show
                tensor.normal_(std=0.2)
        if isinstance(model, transformers.PreTrainedModel):
            model.save_pretrained(folder)
        else:
            torch.save(model.state_dict(), folder / "state.pt")
        if name in models.ADAPTED:
            turnout.nn.save_lora(model, folder / "adapter")
        outputs[name] = models.output_of(model, inputs)
    save_file(inputs, RECORD / "inputs.safetensors")
    save_file(outputs, RECORD / "outputs.safetensors")


if __name__ == "__main__":
    RECORD.mkdir()
    record_interface()
    record_examples()
    record_files()
