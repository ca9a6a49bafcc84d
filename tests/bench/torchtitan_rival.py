"""torchtitan's own trainer and Llama, compiled, on one device and random tokens.

It takes pytorch_baseline.py's arguments and prints the same figures.
"""

import dataclasses
import itertools
import tempfile
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torchtitan.config import JobConfig
from torchtitan.models import llama3
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer

from tests.bench.pytorch_baseline import Workload, common_arguments, measuring, serve, set_up


def _register(w: Workload) -> None:
    shape = llama3.TransformerModelArgs(
        dim=w["hidden"],
        n_layers=w["layers"],
        n_heads=w["heads"],
        n_kv_heads=w["kv_heads"],
        vocab_size=w["vocab"],
        # It has no field for the MLP's width, but rounds that up to a multiple of this.
        multiple_of=w["intermediate"],
        ffn_dim_multiplier=1 / w["hidden"],
    )
    spec = dataclasses.replace(
        llama3.get_train_spec(),
        model_args={"workload": shape},
        build_tokenizer_fn=None,
        build_dataloader_fn=None,
        state_dict_adapter=None,
    )
    register_train_spec("bench", spec)


def _config(w: Workload, precision: str, compiled: bool, folder: str) -> JobConfig:
    config = JobConfig()
    config.job.dump_folder = folder
    config.model.name, config.model.flavor = "bench", "workload"
    config.training.seq_len = w["sequence"]
    config.training.local_batch_size = w["micro_batch"]
    config.training.global_batch_size = w["global_batch"]
    config.optimizer.lr = 3e-4
    config.activation_checkpoint.mode = "none"
    config.compile.enable = compiled
    if precision == "fp8":
        config.model.converters = ["quantize.linear.float8"]
        config.quantize.linear.float8.filter_fqns = ["output"]  # As Lockstep's head stays in bf16.
    return config


def _batches(w: Workload) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
    while True:
        tokens = torch.randint(w["vocab"], (w["micro_batch"], w["sequence"] + 1))
        yield {"input": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()


def main() -> None:
    args = common_arguments(__doc__, precisions=["bf16", "fp8"]).parse_args()
    w, device = set_up(args)
    _register(w)
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(_config(w, args.precision, args.compile, folder))
    batches, numbers = trainer.batch_generator(_batches(w)), itertools.count(1)

    def step() -> None:
        trainer.step = next(numbers)
        trainer.gc_handler.run(trainer.step)
        trainer.train_step(batches)

    serve(args, measuring(w, device, step))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
