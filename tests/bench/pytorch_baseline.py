"""The peer to beat: Llama training in plain PyTorch, on the workloads in workloads.json.

    python pytorch_baseline.py small --threads 2 [--compile]
    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \\
        pytorch_baseline.py small --mode ddp
    python pytorch_baseline.py small --mode roof --threads 2

Modes: single, ddp, fsdp, tp and pp (1F1B). Every mode does the same work a step: one global
batch in fp32, gradient clipping and fused AdamW. Rank 0 prints one line of JSON.
Mode roof trains nothing: it prints the speed at which the model's arithmetic would run at this
machine's best matrix-product rate.
"""

import argparse
import json
import os
import resource
import statistics
import time
import timeit
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

WARMUP_STEPS = 3

type Workload = dict[str, int]
type Step = tuple[list[nn.Parameter], Callable[[torch.Tensor], None]]


class Layer(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        hidden, self.head_dim = w["hidden"], w["hidden"] // w["heads"]
        kv = w["kv_heads"] * self.head_dim
        self.norm1, self.norm2 = nn.RMSNorm(hidden, 1e-5), nn.RMSNorm(hidden, 1e-5)
        self.q, self.o = (nn.Linear(hidden, hidden, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(hidden, kv, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(hidden, w["intermediate"], bias=False) for _ in range(2))
        self.down = nn.Linear(w["intermediate"], hidden, bias=False)
        rates = 10000.0 ** (-torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.outer(torch.arange(w["sequence"]), rates).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat((-second, first), -1) * self.sin

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norm1(x)
        q, k, v = (
            p(h).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for p in (self.q, self.k, self.v)
        )
        h = F.scaled_dot_product_attention(
            self.rotate(q), self.rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.o(h.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def build_blocks(w: Workload) -> list[nn.Module]:
    head = nn.Sequential(
        nn.RMSNorm(w["hidden"], 1e-5), nn.Linear(w["hidden"], w["vocab"], bias=False)
    )
    return [nn.Embedding(w["vocab"], w["hidden"]), *(Layer(w) for _ in range(w["layers"])), head]


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def accumulating_step(w: Workload, mode: str, compiled: bool) -> Step:
    """Returns (parameters, run) for the modes in which every rank runs every layer."""
    blocks = build_blocks(w)
    model = nn.Sequential(*blocks)
    replicas = dist.get_world_size() if mode in ("ddp", "fsdp") else 1
    if mode in ("tp", "fsdp"):
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    if mode == "tp":
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.parallel import (
            ColwiseParallel,
            RowwiseParallel,
            parallelize_module,
        )

        for layer in blocks[1:-1]:
            plan = {name: ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
            parallelize_module(
                layer, mesh, plan | {name: RowwiseParallel() for name in ("o", "down")}
            )
        parallelize_module(blocks[-1], mesh, {"1": ColwiseParallel(output_layouts=Replicate())})
    if compiled:
        for block in blocks[1:]:
            block.compile()
    if mode == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for block in (*blocks, model):
            fully_shard(block, mesh=mesh, reshard_after_forward=False)
    if mode == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    criterion = torch.compile(loss_of) if compiled else loss_of

    def run(tokens: torch.Tensor) -> None:
        mine = tokens.chunk(replicas)[dist.get_rank() if replicas > 1 else 0].split(
            w["micro_batch"]
        )
        for index, batch in enumerate(mine):
            last = index == len(mine) - 1
            if mode == "fsdp":
                model.set_requires_gradient_sync(last)
            with model.no_sync() if mode == "ddp" and not last else nullcontext():
                (criterion(model(batch[:, :-1]), batch[:, 1:]) / len(mine)).backward()

    return list(model.parameters()), run


def pipeline_step(w: Workload, compiled: bool) -> Step:
    """Returns (parameters, run) for 1F1B, with the layers spread evenly over the ranks."""
    from torch.distributed import pipelining

    rank, count = dist.get_rank(), dist.get_world_size()
    blocks = build_blocks(w)
    if compiled:
        for block in blocks[1:]:
            block.compile()
    cuts = [0, *(1 + w["layers"] * i // count for i in range(1, count)), len(blocks)]
    part = nn.Sequential(*blocks[cuts[rank] : cuts[rank + 1]])
    stage = pipelining.PipelineStage(part, rank, count, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(
        stage, w["global_batch"] // w["micro_batch"], loss_fn=loss_of
    )

    def run(tokens: torch.Tensor) -> None:
        inputs = [tokens[:, :-1].contiguous()] if rank == 0 else []
        schedule.step(
            *inputs, target=tokens[:, 1:] if rank == count - 1 else None, return_outputs=False
        )

    return list(part.parameters()), run


def roof(w: Workload) -> dict[str, int]:
    """Counts 6 operations a token for each matrix weight, plus the causal half of attention."""
    hidden, kv = w["hidden"], w["hidden"] * w["kv_heads"] // w["heads"]
    layer = 2 * hidden * (hidden + kv) + 3 * hidden * w["intermediate"] + hidden * w["sequence"]
    flop_per_token = 6 * (w["layers"] * layer + hidden * w["vocab"])
    a = torch.randn(2048, 2048)
    rate = 2 * 2048**3 / min(timeit.repeat(lambda: a @ a, number=1, repeat=10))
    return {"tokens_per_second": round(rate / flop_per_token), "gflops": round(rate / 1e9)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload")
    parser.add_argument(
        "--mode", default="single", choices=["single", "ddp", "fsdp", "tp", "pp", "roof"]
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    w = json.loads(Path(__file__).with_name("workloads.json").read_text())[args.workload]

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    if args.mode == "roof":
        print(json.dumps(vars(args) | roof(w)))
        return
    if args.mode != "single":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo")
    if args.mode == "pp":
        parameters, run = pipeline_step(w, args.compile)
    else:
        parameters, run = accumulating_step(w, args.mode, args.compile)
    # Sharded and plain tensors cannot share one fused call, so each kind is a group of its own.
    kinds: dict[type, list[nn.Parameter]] = {}
    for parameter in parameters:
        kinds.setdefault(type(parameter), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in kinds.values()], 3e-4, fused=True)

    seconds = []
    for _ in range(WARMUP_STEPS + args.steps):
        tokens = torch.randint(w["vocab"], (w["global_batch"], w["sequence"] + 1))
        start = time.perf_counter()
        run(tokens)
        for group in kinds.values():
            nn.utils.clip_grad_norm_(group, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.is_initialized():
            dist.barrier()
        seconds.append(time.perf_counter() - start)

    if not dist.is_initialized() or dist.get_rank() == 0:
        step = statistics.median(seconds[WARMUP_STEPS:])
        figures = {
            "tokens_per_second": round(w["global_batch"] * w["sequence"] / step),
            "step_seconds": round(step, 4),
            "rank0_peak_rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        }
        print(json.dumps(vars(args) | figures))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
