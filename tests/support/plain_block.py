"""A `MoE`'s twin in plain PyTorch, on the same parameters."""

import torch
import torch.nn.functional as F


def plain_experts(module, x, ids, weights):
    out, adapter = torch.zeros_like(x), getattr(module, "adapter", {})

    def project(rows, name, expert):
        result = F.linear(rows, getattr(module, name)[expert])
        if name in adapter:
            result = result + adapter[name].scale * rows @ adapter[name].a[expert].T @ adapter[name].b[expert].T
        return result

    for expert in range(len(module.down_proj)):
        tokens, slots = torch.where(ids == expert)
        gate, up = project(x[tokens], "gate_up_proj", expert).chunk(2, 1)
        out = out.index_add(0, tokens, project(F.silu(gate) * up, "down_proj", expert) * weights[tokens, slots, None])
    return out


def plain_block(layer, x):
    """The output, the logits and the ids, for a renormalised softmax router."""
    logits = F.linear(x, layer.gate.weight)
    scores, bias = logits.softmax(1), layer.gate.e_score_correction_bias
    ids = (scores if bias is None else scores + bias).topk(layer.router.top_k).indices
    y = plain_experts(layer.experts, x, ids, logits.gather(1, ids).softmax(1))
    if layer.experts.shared is not None:
        y = y + plain_experts(layer.experts.shared, x, torch.zeros_like(ids[:, :1]), torch.ones_like(x[:, :1]))
    return y, logits, ids
