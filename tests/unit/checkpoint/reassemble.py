"""Joins a checkpoint's shards into one safetensors file, from the shards' metadata alone.

Usage: reassemble.py CHECKPOINT OUTPUT
"""

import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file


def slices(text: str) -> tuple[slice, ...]:
    return tuple(slice(*map(int, part.split(":"))) for part in text.split(",") if part)


def reassemble(folder: Path) -> dict[str, torch.Tensor]:
    whole: dict[str, torch.Tensor] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, framework="pt") as shard:
            metadata = shard.metadata()
            for name in shard.keys():  # noqa: SIM118 (a shard is not iterable)
                assert metadata[f"{name}:format_version"] == "1"
                shape = [int(n) for n in metadata[f"{name}:unsharded_shape"].split(",") if n]
                stored = shard.get_tensor(name)
                tensor = whole.setdefault(name, torch.zeros(shape, dtype=stored.dtype))
                for pair in metadata[f"{name}:slices"].split(";"):
                    local, target = map(slices, pair.split("->"))
                    tensor[target] = stored[local].reshape(tensor[target].shape)
    return whole


if __name__ == "__main__":
    save_file(reassemble(Path(sys.argv[1])), sys.argv[2])
