"""Measures Lockstep on two cores. Only ratios within one run mean much on a machine that drifts."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType

from tests.bench import checkpoint, memory, pipeline, speed, tokenizer
from tests.bench.harness import CORES, ROOT, Bench, BenchError, dev

# A suite is a module with `run(bench)`. The first line of its docstring goes into the help.
SUITES: dict[str, ModuleType] = {
    "speed": speed,
    "memory": memory,
    "pipeline": pipeline,
    "checkpoint": checkpoint,
    "tokenizer": tokenizer,
}
WORKLOADS = json.loads(Path(__file__).with_name("workloads.json").read_text())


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
    parser.add_argument("--steps", type=positive, default=7, help="timed steps a run (default: 7)")
    parser.add_argument(
        "--workloads",
        type=subset_of(WORKLOADS),
        default=",".join(WORKLOADS),
        help="for speed and pipeline (default: %(default)s)",
    )
    parser.add_argument(
        "--modes",
        type=subset_of(speed.LAYOUTS),
        default=",".join(speed.LAYOUTS),
        help="for speed: PyTorch's modes, each run beside our like layout (default: %(default)s)",
    )
    return parser.parse_intermixed_args()


def measure(arguments: argparse.Namespace) -> None:
    dev("build")
    # Every program that is started from here on inherits the same cores.
    cores = sorted(os.sched_getaffinity(0))[:CORES]
    os.sched_setaffinity(0, cores)
    print(f"Cores {cores}; load average {os.getloadavg()[0]:.1f}", flush=True)
    # Not in /tmp, which may be memory rather than a disk.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / "out") as scratch:
        bench = Bench(
            workloads={name: WORKLOADS[name] for name in arguments.workloads},
            modes=arguments.modes,
            rounds=arguments.rounds,
            steps=arguments.steps,
            scratch=Path(scratch),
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
