"""Checkpoints that compressed-tensors quantises, packs and describes, and that it reads back."""

import json
from collections import defaultdict

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.utils.match import is_match
from safetensors.torch import load_file, save_file

EXPERTS = r"re:.*experts?\."  # routed and shared


def group(preset, *targets, **changes):
    """A preset of compressed-tensors, with changes to its weights' arguments."""
    fields = preset_name_to_scheme(preset, list(targets or [EXPERTS])).model_dump()
    return QuantizationScheme.model_validate(fields | {"weights": fields["weights"] | changes})


def save_compressed(model, folder, groups, ignore=(), format=None):
    """Saves the model as llm-compressor does, with a linear layer for each of an expert's projections.

    Returns all tensors as compressed-tensors expands them again, by their names in the checkpoint.
    """
    model.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    layers = _linear_layers(tensors)
    config = QuantizationConfig(
        config_groups={f"group_{n}": each for n, each in enumerate(groups)}, ignore=list(ignore)
    )
    apply_quantization_config(layers, config, show_progress=False)
    names = [name for name, module in layers.named_modules() if hasattr(module, "quantization_scheme")]
    for name in names:
        _calibrate(layers.get_submodule(name))
    compressor = ModelCompressor.from_pretrained_model(layers, quantization_format=format)
    compressor.compress_model(layers)
    compressor.update_config(str(folder))
    others = {name: tensor for name, tensor in tensors.items() if name.removesuffix(".weight") not in names}
    packed = {name: tensor.contiguous() for name, tensor in layers.state_dict().items()}
    save_file(others | packed, folder / "model.safetensors", {"format": "pt"})
    compressor.decompress_model(layers)
    return others | {f"{name}.weight": layers.get_submodule(name).weight.data for name in names}


def _linear_layers(tensors):
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and name.endswith(".weight") and "embed" not in name:
            *path, last, _ = name.split(".")
            parent = root
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, torch.nn.Module())
                parent = getattr(parent, step)
            parent.add_module(last, torch.nn.Linear(*tensor.mT.shape, bias=False, dtype=tensor.dtype))
            getattr(parent, last).weight.data = tensor
    return root


@torch.no_grad()
def _calibrate(linear):
    """Scales from each block's least and largest value, which llm-compressor's observers would find."""
    arguments, (outputs, inputs) = linear.quantization_scheme.weights, linear.weight.shape
    rows, columns = arguments.block_structure or (outputs if arguments.strategy == "tensor" else 1, inputs)
    columns = arguments.group_size if (arguments.group_size or 0) > 0 else columns
    padded = torch.nn.functional.pad(linear.weight, (0, -inputs % columns, 0, -outputs % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    low, high, global_scale = blocks.amin((1, 3)), blocks.amax((1, 3)), None
    if hasattr(linear, "weight_global_scale"):
        global_scale = linear.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
    scale, zero_point = calculate_qparams(low, high, arguments, global_scale=global_scale)
    linear.weight_scale.copy_(scale.view_as(linear.weight_scale))
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.copy_(zero_point.view_as(linear.weight_zero_point))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(linear, name):
            getattr(linear, name).fill_(0.5)


def read_compressed(folder):
    """The weight of each quantised layer in a checkpoint, as compressed-tensors matches and expands it."""
    config = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    modules, linear, values = defaultdict(dict), torch.nn.Linear(1, 1), {}
    for file in folder.glob("*.safetensors"):
        for key, tensor in load_file(file).items():
            name, _, leaf = key.rpartition(".")
            modules[name][leaf] = tensor
    for name, tensors in modules.items():
        for scheme in config.config_groups.values():
            if is_match(name, linear, scheme.targets, config.ignore):
                compressor = BaseCompressor.get_value_from_registry(scheme.format)
                values[name] = compressor.decompress(tensors, scheme)["weight"]
    return values
