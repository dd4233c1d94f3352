"""Every architecture that uses the experts hook matches its eager logits and gradients, or is refused by name."""

import copy

import pytest
import torch

from support.hooked_models import EXPERTS_CLASSES, HIDDEN, VOCABULARY, build, on_our_kernels, relative_error
from turnout import testing
from turnout.integrations import transformers as plugin
from turnout.nn.missing_experts import ROUTER

# All of these are newer than transformers 5.17.
REFUSED = {
    "ErgoExperts": "it has post_expert_norm",
    "Inkling2Experts": "its activation is none of Turnout's",
    "Inkling2LoopExperts": "its activation is none of Turnout's",
    "MuseSparkExperts": "it has post_expert_norm",
}
ACCEPTED = [name for name in EXPERTS_CLASSES if name not in REFUSED]
plugin.register()


def logits_and_gradients(model, name):
    generator = torch.Generator().manual_seed(1)
    inputs = {"input_ids": torch.randint(3, VOCABULARY, (2, 12), generator=generator).to(model.device)}
    if "Talker" in name:  # it has no embeddings of its own
        inputs = {"inputs_embeds": torch.randn(2, 12, HIDDEN, generator=generator).to(model.device, model.dtype)}
    logits = model(**inputs)[0]
    logits.backward(torch.randn(logits.shape, generator=generator).to(logits))
    return logits.flatten(0, 1), {key: each.grad for key, each in model.named_parameters() if each.grad is not None}


def pair(name, dtype, device):
    eager = build(name, dtype).to(device)
    ours = copy.deepcopy(eager)
    ours.set_experts_implementation("turnout")
    return eager, ours


def experts_of(model, name):
    return [module for module in model.modules() if type(module).__name__ == name]


def test_the_list_is_whole_and_few_are_refused():
    assert len(ACCEPTED) >= 55 and len(REFUSED) <= 5
    named = {"mixtral", "qwen3_moe", "deepseek_v3", "deepseek_v4", "gpt_oss", "glm4_moe", "granitemoe"}
    assert named <= {EXPERTS_CLASSES[name] for name in ACCEPTED}


@pytest.mark.parametrize("name", EXPERTS_CLASSES)
def test_matches_eager_or_is_refused(name, monkeypatch):
    eager, ours = pair(name, torch.float32, "cpu")
    if name in REFUSED:
        with pytest.raises(NotImplementedError, match=f"{name} of .* {REFUSED[name]}"):
            logits_and_gradients(ours, name)
        return
    calls, apply_experts = [], plugin.apply_experts
    monkeypatch.setattr(plugin, "apply_experts", lambda *a, **k: calls.append(a) or apply_experts(*a, **k))
    expected, expected_gradients = logits_and_gradients(eager, name)
    assert not calls
    logits, gradients = logits_and_gradients(ours, name)
    assert calls
    for module in experts_of(ours, name):  # a router that seemed larger would make each call wait for the device
        note = vars(module).get(ROUTER)
        choices = module.num_experts if note is None else len(note.projection.weight) - note.spare_rows
        assert choices == len(module.down_proj)
    testing.assert_rows_close(logits, expected, limit=1e-4)
    assert any("down_proj" in key for key in expected_gradients)
    floor = 1e-6 * max(float(each.norm()) for each in expected_gradients.values())  # some are only rounding noise
    for key, gradient in expected_gradients.items():
        assert (gradients[key] - gradient).norm() <= 1e-3 * gradient.norm() + floor, key


@pytest.mark.parametrize(
    ("name", "where"),
    [("GptOssExperts", "cpu"), *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ACCEPTED)],
)
def test_matches_eager_in_bf16(name, where):
    """The eager experts work in fp32. A last bit could change a later router's choice, so each of our layers but the
    last is compared and then hands on the eager values, with its own gradient."""
    device = torch.device(where)
    eager, ours = pair(name, torch.bfloat16, device)
    outputs = []
    for module in experts_of(eager, name):
        module.float().register_forward_pre_hook(lambda _, args: (args[0].float(), args[1], args[2].float()))
        module.register_forward_hook(lambda _, args, y: outputs.append(y.detach()) or y.bfloat16())

    def compare(module, args, y):
        exact = outputs.pop(0)
        testing.assert_rows_close(y.detach(), exact)
        return y - y.detach() + exact.bfloat16() if outputs else y

    for module in experts_of(ours, name):
        module.register_forward_hook(compare)
    expected, expected_gradients = logits_and_gradients(eager, name)
    with on_our_kernels(device):
        logits, gradients = logits_and_gradients(ours, name)
    assert not outputs
    testing.assert_rows_close(logits, expected, limit=0.02)
    for key, gradient in expected_gradients.items():
        if ".experts." in key:
            assert relative_error(gradients[key], gradient) < 0.02, key
    whole = [torch.cat([each[key].flatten() for key in expected_gradients]) for each in (gradients, expected_gradients)]
    assert relative_error(*whole) < 0.02
