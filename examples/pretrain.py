"""Pre-trains a small MoE language model on the bytes of a file, with FSDP2 and expert parallelism, on GPUs or CPUs.

    torchrun --nproc-per-node 2 examples/pretrain.py README.md run

It saves into the folder `run`. Started again, on any number of ranks, it goes on from the last checkpoint there.
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import typer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.utils.checkpoint import checkpoint

import turnout

HIDDEN, HEADS, LAYERS, LENGTH, BATCH = 128, 4, 2, 64, 16
EXPERTS, INTERMEDIATE, ROUTER = 8, 128, turnout.Router(top_k=2, score="sigmoid")
Z_LOSS, BIAS_RATE = 1e-3, 1e-2  # a long run would move the bias more slowly


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.qkv, self.mix = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False), nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.moe = turnout.nn.MoE(HIDDEN, INTERMEDIATE, EXPERTS, ROUTER, choice_bias=True, shared_size=INTERMEDIATE)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        y, stats = self.moe(self.moe_norm(x), return_stats=True)
        return x + y, stats.z_loss


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, HIDDEN), nn.Embedding(LENGTH, HIDDEN)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, 256, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss for predicting each byte of [batch, LENGTH + 1] from those before it."""
        x, z_losses = self.bytes(tokens[:, :-1]) + self.positions.weight, []
        for block in self.blocks:
            x, z_loss = checkpoint(block, x, use_reentrant=False)
            z_losses.append(z_loss)
        logits = self.head(self.norm(x)).float()
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) + Z_LOSS * sum(z_losses)


def build(mesh: DeviceMesh) -> Model:
    """No rank ever holds the whole model."""
    with torch.device("meta"):
        model = Model()
    experts = turnout.nn.shard_experts(model, mesh)
    policy = MixedPrecisionPolicy(torch.bfloat16 if mesh.device_type == "cuda" else None, torch.float32)
    for part in *model.blocks, model:
        fully_shard(part, mesh=mesh, mp_policy=policy, ignored_params=experts)
    model.to_empty(device=mesh.device_type)

    torch.manual_seed(0)
    for module in model.modules():
        if isinstance(module, turnout.nn.MoE | nn.RMSNorm):
            module.reset_parameters()
        elif isinstance(module, nn.Linear | nn.Embedding):  # drawn whole, to be the same on any number of ranks
            values = 0.02 * torch.randn(module.weight.shape, device=mesh.device_type)
            module.weight.detach().copy_(distribute_tensor(values, mesh, module.weight.placements, src_data_rank=None))
    return model


def own_batch(data: torch.Tensor, step: int, mesh: DeviceMesh) -> torch.Tensor:
    starts = torch.randint(len(data) - LENGTH, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return data[starts.chunk(mesh.size())[mesh.get_rank()] + torch.arange(LENGTH + 1)].to(mesh.device_type, torch.int64)


def train(mesh: DeviceMesh, data: torch.Tensor, folder: Path, steps: int, save_every: int, rate: float) -> None:
    model = build(mesh)
    optimizer, balancer = torch.optim.AdamW(model.parameters(), rate), turnout.nn.BiasBalancer(model, BIAS_RATE)

    def state() -> dict[str, dict]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    # A checkpoint's metadata is written last, so one that was cut short is passed over.
    done = max((int(each.parent.name.removeprefix("step-")) for each in folder.glob("step-*/.metadata")), default=0)
    if done:
        dcp.load(saved := state(), checkpoint_id=folder / f"step-{done}")
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

    for step in range(done + 1, steps + 1):
        loss = model(own_batch(data, step, mesh))
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
        optimizer.step()
        optimizer.zero_grad()
        loads = torch.stack(list(balancer.step().values())).float()

        dist.all_reduce(mean := loss.detach() / mesh.size())
        if mesh.get_rank() == 0:
            busiest = loads.max() / loads.mean()
            print(f"step {step}: loss {mean:.5f}, gradient norm {norm:.5f}, busiest expert {busiest:.2f}x", flush=True)
        if step % save_every == 0 or step == steps:
            dcp.save(state(), checkpoint_id=folder / f"step-{step}")


def main(text: Path, folder: Path, steps: int = 200, save_every: int = 100, learning_rate: float = 3e-3) -> None:
    if "LOCAL_RANK" not in os.environ:
        raise typer.BadParameter("start this script with torchrun")
    if not text.is_file() or text.stat().st_size <= LENGTH:
        raise typer.BadParameter(f"{text} must be a file of more than {LENGTH} bytes")
    if folder.is_file():
        raise typer.BadParameter(f"{folder} is a file, and checkpoints need a folder")
    if EXPERTS % (ranks := int(os.environ["WORLD_SIZE"])):
        raise typer.BadParameter(f"{ranks} ranks cannot share {EXPERTS} experts evenly")
    if save_every < 1:
        raise typer.BadParameter("--save-every must be at least 1")
    data = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8)
    mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (ranks,))
    train(mesh, data, folder, steps, save_every, learning_rate)
    dist.barrier()  # gloo aborts if Python ends while its threads still hold tensors
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
