"""The MoE blocks that ModelOpt, GPTQModel, AutoAWQ and AutoRound wrote. See checkpoints/producers/make.py."""

from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from .tiny_models import edit_json

FILES = Path(__file__).parents[1] / "checkpoints/producers"


def unpack(name, folder, changes=None, **config):
    """Lays out the checkpoint, with changes to its tensors and its quantization_config, and returns the values."""
    for file, text in safe_open(FILES / f"{name}.safetensors", "pt").metadata().items():
        (folder / file).write_text(text)
    edit_json(folder / "config.json", lambda fields: fields["quantization_config"].update(config))
    tensors = load_file(FILES / f"{name}.safetensors")
    values = {key: tensors.pop(key) for key in list(tensors) if key.startswith("values.")}
    save_file(tensors | (changes(tensors) if changes else {}), folder / "model.safetensors")
    return values
