"""One rank of the checkpoint benchmark's peer, torch.distributed.checkpoint.

It takes the commands of checkpoint_bench.cc. Usage: checkpoint_peer.py DIRECTORY RANK
"""

import math
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

RANKS = 2


def values(shape: list[int]) -> torch.Tensor:
    return torch.arange(math.prod(shape)).float().view(shape)


def main(directory: Path, rank: int) -> None:
    # Gloo prints to standard output, which must carry nothing but answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")
    torch.set_num_threads(1)
    store = dist.FileStore(str(directory / "rendezvous"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    saved: dict[str, DTensor] = {}
    loaded: dict[str, torch.Tensor] = {}
    for line in sys.stdin:
        match line.split():
            case ["tensor", name, *numbers]:
                dimension, stage, *shape = map(int, numbers)
                part = values(shape).chunk(RANKS, dimension)[rank]
                part = part.clone(memory_format=torch.contiguous_format)
                saved[name] = DTensor.from_local(part, mesh, [Shard(dimension)])
                if stage == rank:
                    loaded[name] = torch.zeros(shape)
            case ["save", step]:
                writer = dcp.FileSystemWriter(directory / f"step-{step}", sync_files=True)
                dcp.save(saved, storage_writer=writer)
            case ["load", step]:
                dcp.load(loaded, checkpoint_id=directory / f"step-{step}")
            case ["check"]:
                for name, tensor in loaded.items():
                    if not torch.equal(tensor, values(list(tensor.shape))):
                        sys.exit(f"{name} did not load as it was saved")
            case _:
                sys.exit(f"unknown command: {line}")
        print("ok", file=answers, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
