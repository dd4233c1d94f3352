"""FlashInfer-Bench's DeepSeek-V3 problem: its inputs, its answer in fp32, and its rule for passing."""

import torch

FP8 = torch.float8_e4m3fn


def codes(*shape, device):
    return torch.randn(shape, dtype=torch.bfloat16, device=device).clamp_(-2, 2).to(FP8)


def make_weights(hidden=7168, intermediate=2048, local=32, device="cpu"):
    """Scales are plain normal numbers, as the benchmark's are: half are negative."""
    return {
        "gemm1_weights": codes(local, 2 * intermediate, hidden, device=device),
        "gemm1_weights_scale": torch.randn(local, 2 * intermediate // 128, hidden // 128, device=device),
        "gemm2_weights": codes(local, hidden, intermediate, device=device),
        "gemm2_weights_scale": torch.randn(local, hidden // 128, intermediate // 128, device=device),
    }


def make_tensors(tokens, weights):
    """The eight tensors, in the order of the signature."""
    hidden, device = weights["gemm1_weights"].shape[2], weights["gemm1_weights"].device
    return {
        "routing_logits": torch.randn(tokens, 256, device=device),
        "routing_bias": torch.randn(256, device=device).bfloat16(),
        "hidden_states": codes(tokens, hidden, device=device),
        "hidden_states_scale": torch.randn(hidden // 128, tokens, device=device),
    } | weights


def deepseek_routing(tensors, top_k=8, groups=8, kept=4):
    score = tensors["routing_logits"].float().sigmoid()
    choice = (score + tensors["routing_bias"].float()).unflatten(1, (groups, -1))
    dropped = choice.topk(2).values.sum(2).topk(groups - kept, largest=False).indices
    choice[torch.arange(len(score), device=score.device)[:, None], dropped] = torch.finfo(torch.float32).min
    ids = choice.flatten(1).topk(top_k).indices
    chosen = score.gather(1, ids)
    return chosen / (chosen.sum(1, keepdim=True) + 1e-20), ids


def swiglu(gate, up, expert):
    return torch.nn.functional.silu(gate) * up


def answer(tensors, offset, factor, routing=None, activation=swiglu):
    def matrix(name, expert):
        scale = tensors[name + "_scale"][expert].float()
        return tensors[name][expert].float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)

    def bias(name, expert):
        return tensors[name][expert] if name in tensors else 0

    x = tensors["hidden_states"].float() * tensors["hidden_states_scale"].float().T.repeat_interleave(128, 1)
    weights, ids = routing or deepseek_routing(tensors)
    out = torch.zeros_like(x)
    for expert in range(len(tensors["gemm1_weights"])):
        token, slot = (ids == offset + expert).nonzero(as_tuple=True)
        if len(token):
            up, gate = (x[token] @ matrix("gemm1_weights", expert).T + bias("gemm1_bias", expert)).chunk(2, 1)
            y = activation(gate, up, expert) @ matrix("gemm2_weights", expert).T + bias("gemm2_bias", expert)
            out[token] += y * (factor * weights[token, slot, None])
    return out


def share_passing(got, expected, atol, rtol):
    """An element fails if it is off by more than both tolerances. One NaN or infinity fails them all."""
    expected = expected.bfloat16().float()
    error = (got.float() - expected).abs()
    failing = (error > atol) & (error / (expected.abs() + 1e-8) > rtol)
    return 1 - failing.float().mean().item() if got.isfinite().all() else 0.0
