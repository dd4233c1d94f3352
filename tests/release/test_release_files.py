"""What release 2aaa0af stored still opens, and gives the outputs that it gave there."""

from pathlib import Path

import pytest
import torch
from release import models
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from turnout import nn, testing
from turnout.integrations.transformers import register

RECORD = Path(__file__).parent / "record"
INPUTS, OUTPUTS = (load_file(RECORD / f"{name}.safetensors") for name in ("inputs", "outputs"))


def stored_state(name):
    folder = RECORD / "stored" / name
    return (
        torch.load(folder / "state.pt") if (folder / "state.pt").exists() else load_file(folder / "model.safetensors")
    )


def assert_gives_recorded_output(model, name):
    testing.assert_rows_close(models.output_of(model, INPUTS), OUTPUTS[name], limit=1e-4)


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_state_dict_loads(name):
    model = models.build(name, seed=1)
    model.load_state_dict(stored_state(name))
    assert_gives_recorded_output(model, name)


@pytest.mark.parametrize("name", [name for name in OUTPUTS if "prepared" in name])
def test_a_prepared_layers_state_dict_loads_into_one_that_is_not(name):
    model = models.build(name, seed=1)
    getattr(model, "experts", model).unprepare()
    model.load_state_dict(stored_state(name))
    assert_gives_recorded_output(model, name)


@pytest.mark.parametrize("name", models.ADAPTED)
def test_an_adapter_loads(name):
    model = models.build(name, seed=1, lora=False)
    model.load_state_dict({key: tensor for key, tensor in stored_state(name).items() if ".adapter." not in key})
    assert testing.row_errors(models.output_of(model, INPUTS), OUTPUTS[name]).max() > 0.01
    nn.load_lora(model, RECORD / "stored" / name / "adapter")
    assert_gives_recorded_output(model, name)


@pytest.mark.parametrize("name", ["mixtral-dense-lora", "gpt-oss-dense-lora"])
def test_a_saved_model_and_its_adapter_load(name):
    register()
    model = AutoModelForCausalLM.from_pretrained(RECORD / "stored" / name, experts_implementation="turnout")
    nn.load_lora(model, RECORD / "stored" / name / "adapter")
    assert_gives_recorded_output(model, name)


def test_from_pretrained_refuses_experts_that_were_saved_in_our_own_layout():
    register()
    with pytest.raises(NotImplementedError, match="load_state_dict then takes these weights"):
        AutoModelForCausalLM.from_pretrained(RECORD / "stored" / "qwen3-fp8")
