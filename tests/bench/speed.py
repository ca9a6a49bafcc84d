"""Tokens a second in each layout, beside the matching mode of eager PyTorch."""

import functools
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from tests.bench.harness import CORES, Bench, Json, output_of, print_table, step_seconds

# From the peer's mode to the layout that does the same.
LAYOUTS: dict[str, Json] = {
    "single": {},
    "ddp": {"dp": CORES},
    "fsdp": {"dp": CORES, "zero_stage": 1},
    "tp": {"tp": CORES},
    "pp": {"pp": CORES, "schedule": "1f1b"},
}


def _ours(bench: Bench, name: str, mode: str) -> float:
    workload = bench.workloads[name]
    seconds = statistics.median(step_seconds(bench.train(bench.job(workload, **LAYOUTS[mode]))))
    return workload["global_batch"] * workload["sequence"] / seconds


def _peer(bench: Bench, name: str, mode: str) -> float:
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
    launcher, threads = ([], CORES) if mode == "single" else ([*torchrun.split(), str(CORES)], 1)
    script = Path(__file__).with_name("pytorch_baseline.py")
    options = [f"--mode={mode}", f"--threads={threads}", f"--steps={bench.steps}"]
    output = output_of(sys.executable, *launcher, script, name, *options)
    return float(json.loads(output.splitlines()[-1])["tokens_per_second"])


def _layout_name(mode: str) -> str:
    return " ".join(f"{key}={value}" for key, value in LAYOUTS[mode].items()) or "single"


def _row(layout: str, ours: list[float], mode: str, peer: list[float]) -> list[str]:
    def spread(rates: list[float]) -> str:
        return f"{statistics.median(rates):,.0f} ({min(rates):,.0f}-{max(rates):,.0f})"

    ratio = statistics.median(ours) / statistics.median(peer)
    return [layout, spread(ours), mode, spread(peer), f"{ratio:.2f}"]


def _compare(bench: Bench, name: str) -> None:
    contenders: dict[tuple[str, str], Callable[[], float]] = {}
    for mode in bench.modes:
        contenders["ours", mode] = functools.partial(_ours, bench, name, mode)
        contenders["peer", mode] = functools.partial(_peer, bench, name, mode)
    rates = bench.alternate(contenders)

    rows = [_row(_layout_name(m), rates["ours", m], m, rates["peer", m]) for m in bench.modes]
    ours = max(bench.modes, key=lambda mode: statistics.median(rates["ours", mode]))
    peer = max(bench.modes, key=lambda mode: statistics.median(rates["peer", mode]))
    rows.append(
        _row(
            f"best: {_layout_name(ours)}", rates["ours", ours], f"best: {peer}", rates["peer", peer]
        )
    )
    print_table(
        f"Speed on {name}: tokens a second, median (lowest-highest) of {bench.rounds}",
        ["Lockstep", "tokens/s", "PyTorch", "tokens/s", "ratio"],
        rows,
    )


def run(bench: Bench) -> None:
    for name in bench.workloads:
        _compare(bench, name)
