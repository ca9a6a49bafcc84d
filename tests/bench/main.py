"""Measures Lockstep on two cores. Only ratios within one run mean much on a machine that drifts."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType

from tests.bench import checkpoint, controller, memory, pipeline, plan, recovery, speed, tokenizer
from tests.bench.harness import CORES, ROOT, Bench, BenchError, dev

# A suite is a module with `run(bench)`. The first line of its docstring goes into the help.
SUITES: dict[str, ModuleType] = {
    "speed": speed,
    "memory": memory,
    "pipeline": pipeline,
    "checkpoint": checkpoint,
    "tokenizer": tokenizer,
    "recovery": recovery,
    "controller": controller,
    "plan": plan,
}
WORKLOADS = json.loads(Path(__file__).with_name("workloads.json").read_text())
DEFAULT_WORKLOADS = {"cpu": ["tiny", "small"], "cuda": ["1b"]}


def subset_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return names

    return parse


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    summaries = (f"  {name:12}{str(s.__doc__).splitlines()[0]}" for name, s in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog="suites:\n" + "\n".join(summaries),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", choices=SUITES, help="default: speed")
    parser.add_argument("--rounds", type=positive, default=5, help="runs of each (default: 5)")
    parser.add_argument(
        "--steps", type=positive, help="timed steps a run (default: 7; for speed, by the workload)"
    )
    parser.add_argument(
        "--device",
        choices=DEFAULT_WORKLOADS,
        default="cpu",
        help="for speed: cuda trains in bf16 on one and two GPUs (default: cpu, in fp32)",
    )
    parser.add_argument(
        "--workloads",
        type=subset_of(WORKLOADS),
        help="for speed, pipeline and plan (default: tiny,small; with --device cuda, 1b)",
    )
    parser.add_argument(
        "--modes",
        type=subset_of(speed.LAYOUTS),
        default=",".join(speed.LAYOUTS),
        help="for speed: PyTorch's modes, each run beside our like layout (default: %(default)s)",
    )
    parser.add_argument(
        "--compiled",
        type=subset_of([*speed.LAYOUTS, "none"]),
        default="single,ddp",
        help="for speed: the modes that also run under torch.compile (default: %(default)s)",
    )
    arguments = parser.parse_intermixed_args()
    if arguments.device == "cuda" and set(arguments.suites) - {"speed"}:
        parser.error("--device cuda is only for the suite speed")
    return arguments


def measure(arguments: argparse.Namespace) -> None:
    if arguments.device == "cpu":
        dev("build")
    elif shutil.which("nvidia-smi"):
        dev("build", "--cuda")
    else:
        raise BenchError("--device cuda: found no nvidia-smi, so no NVIDIA driver")
    # Every program that is started from here on inherits the same cores.
    cores = sorted(os.sched_getaffinity(0))[: CORES if arguments.device == "cpu" else None]
    os.sched_setaffinity(0, cores)
    print(f"Cores {cores}; load average {os.getloadavg()[0]:.1f}", flush=True)
    # Not in /tmp, which may be memory rather than a disk.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / "out") as scratch:
        bench = Bench(
            workloads={
                name: WORKLOADS[name]
                for name in arguments.workloads or DEFAULT_WORKLOADS[arguments.device]
            },
            modes=arguments.modes,
            rounds=arguments.rounds,
            chosen_steps=arguments.steps,
            scratch=Path(scratch),
            compiled=arguments.compiled,
            device=arguments.device,
        )
        for name in arguments.suites or ["speed"]:
            SUITES[name].run(bench)


def main() -> int:
    try:
        measure(parse_arguments())
    except BenchError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
