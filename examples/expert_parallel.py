"""One layer's experts over several GPUs, or CPU processes, with each exchange.

torchrun --nproc-per-node 2 examples/expert_parallel.py
"""

import os

import torch
import torch.distributed as dist

import turnout
from turnout import parallel, reference, testing

EXPERTS, HIDDEN, INTERMEDIATE = 16, 256, 128


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    router, whole = turnout.Router(top_k=4), testing.random_experts(EXPERTS, HIDDEN, INTERMEDIATE, device=device)
    mine = parallel.shard(whole, parallel.Share(rank, ranks))

    # The same tokens on every rank, and then different ones.
    for exchange, tokens, seed in (("all_reduce", 32, 0), ("all_to_all", 32 + rank, 2 * rank)):
        x = testing.random_rows(tokens, HIDDEN, device=device, seed=seed)
        logits = testing.random_rows(tokens, EXPERTS, device=device, seed=seed + 1)
        y = parallel.moe(x, logits, router, mine, exchange=exchange)
        error = testing.row_errors(y, reference.moe(x, logits, router, whole)).max()
        print(f"rank {rank}, {exchange}: {tokens} rows, off by at most {error:.2%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
