"""A DDP job that resumes from its checkpoint when torchrun restarts it. recovery.py runs it.

Arguments: a workload as JSON, a folder, and the steps between saves. Rank 1 appends a line to
steps.jsonl in the folder for each step.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from tests.bench.pytorch_baseline import build_blocks, loss_of


def main() -> None:
    w, folder, save_every = json.loads(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    restart = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # torchrun's store outlives a restart, and still holds the dead ranks' addresses.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"restart-{restart}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)

    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*build_blocks(w, torch.device("cpu"), torch.float32))
    )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    checkpoint, done = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    with (folder / "steps.jsonl").open("a") as record:
        for step in itertools.count(done + 1):
            tokens = torch.randint(w["vocab"], (w["global_batch"] // size, w["sequence"] + 1))
            loss_of(model(tokens[:, :-1]), tokens[:, 1:]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if rank == 1:
                line = {"restart": restart, "step": step, "time": time.time(), "pid": os.getpid()}
                print(json.dumps(line), file=record, flush=True)
            if rank == 0 and step % save_every == 0:
                unfinished = checkpoint.with_suffix(".partial")
                torch.save((step, model.state_dict(), optimizer.state_dict()), unfinished)
                unfinished.replace(checkpoint)


if __name__ == "__main__":
    main()
