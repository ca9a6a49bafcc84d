"""Tokens a second and peak memory in each layout, beside PyTorch and the matrix-product roof."""

import functools
import json
import math
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from tests.bench.harness import (
    CORES,
    WARMUP_STEPS,
    Bench,
    BenchError,
    Json,
    Workload,
    output_of,
    print_table,
    step_seconds,
)
from tests.bench.peer import Peer

# From the peer's mode to the name and settings of the layout that does the same.
LAYOUTS: dict[str, tuple[str, Json]] = {
    "single": ("one worker", {}),
    "ddp": (f"dp = {CORES}", {"dp": CORES}),
    "fsdp": (f"dp = {CORES}, ZeRO-1", {"dp": CORES, "zero_stage": 1}),
    "tp": (f"tp = {CORES}", {"tp": CORES}),
    "pp": (f"pp = {CORES}, zbv", {"pp": CORES, "schedule": "zbv"}),
}
_PEER_NAMES = {
    "single": "one process",
    "ddp": "DDP",
    "fsdp": "FSDP2",
    "tp": "tensor parallelism",
    "pp": "1F1B",
}
# Unless --steps says otherwise, a run has as many steps as the roof would do in so many seconds.
_RUN_SECONDS = 0.6
_FEWEST_STEPS = 3


@dataclass(frozen=True)
class _Run:
    tokens_per_second: float
    peak_mib: float  # Of the largest process.


@dataclass(frozen=True)
class _Contender:
    mode: str
    ours: bool = False
    compiled: bool = False

    def __str__(self) -> str:
        if self.ours:
            return f"Lockstep, {LAYOUTS[self.mode][0]}"
        return f"PyTorch, {_PEER_NAMES[self.mode]}{', compiled' if self.compiled else ''}"


type _Medians = dict[_Contender, _Run]


def _tokens(workload: Workload) -> int:
    return workload["global_batch"] * workload["sequence"]


def _doctor(bench: Bench) -> Json:
    device = "cpu" if bench.device == "cpu" else "cuda:0"
    options = ["--check", "arithmetic", "--device", device, "--threads", str(CORES)]
    report: Json = json.loads(output_of(bench.lockstep, "doctor", "--json", *options))
    return report


class _Roof:
    """The best rate of large matrix products that any library at hand has reached so far."""

    def __init__(self, bench: Bench, peer: Peer) -> None:
        self._bench, self._peer = bench, peer
        self._flop_per_token = 0
        self.flops: dict[str, float] = {}

    def measure(self) -> None:
        (figures,) = self._peer.measure(1)
        self._flop_per_token = figures["flop_per_token"]
        ours = _doctor(self._bench)["matmul_flops"][self._bench.precision]
        for library, rate in (figures["flops"] | {"Lockstep": ours}).items():
            self.flops[library] = max(rate, self.flops.get(library, 0))

    def tokens_per_second(self, mode: str) -> float:
        devices = CORES if self._bench.device != "cpu" and mode != "single" else 1
        return devices * max(self.flops.values()) / self._flop_per_token


def _run_ours(bench: Bench, workload: Workload, mode: str, steps: int) -> _Run:
    # Long steps are steady from the second on, and more of a warm-up would only take time.
    warmup = 1 if bench.device == "cpu" and steps <= _FEWEST_STEPS else WARMUP_STEPS
    job = bench.job(workload, **LAYOUTS[mode][1])
    job["training"]["steps"] = warmup + steps
    metrics = bench.train(job)
    return _Run(
        _tokens(workload) / statistics.median(step_seconds(metrics, warmup)),
        max(step["peak_memory_mib"] for step in metrics),
    )


def _run_peer(peer: Peer, steps: int) -> _Run:
    ranks = peer.measure(steps)
    return _Run(
        statistics.mean(rank["tokens_per_second"] for rank in ranks),
        max(rank["peak_memory_mib"] for rank in ranks),
    )


def _measure(bench: Bench, name: str, modes: list[str]) -> _Medians:
    workload = bench.workloads[name]
    with ExitStack() as stack:
        roof = _Roof(bench, stack.enter_context(Peer(bench, name, "roof")))
        roof.measure()
        fitting = math.ceil(_RUN_SECONDS * roof.tokens_per_second("single") / _tokens(workload))
        steps = bench.chosen_steps or max(_FEWEST_STEPS, fitting)
        contenders: dict[_Contender, Callable[[], _Run]] = {}
        for mode in modes:
            contenders[_Contender(mode, ours=True)] = functools.partial(
                _run_ours, bench, workload, mode, steps
            )
            for compiled in (False, True) if mode in bench.compiled else (False,):
                peer = stack.enter_context(Peer(bench, name, mode, compiled))
                contenders[_Contender(mode, compiled=compiled)] = functools.partial(
                    _run_peer, peer, steps
                )
        results = bench.alternate(contenders, after_round=roof.measure)

    medians: _Medians = {}
    rows = []
    for contender, runs in results.items():
        rates = [run.tokens_per_second for run in runs]
        median = _Run(statistics.median(rates), statistics.median(run.peak_mib for run in runs))
        medians[contender] = median
        rows.append(
            [
                str(contender),
                f"{median.tokens_per_second:,.0f} ({min(rates):,.0f}-{max(rates):,.0f})",
                f"{median.tokens_per_second / roof.tokens_per_second(contender.mode):.0%}",
                f"{median.peak_mib:,.0f}",
            ]
        )
    print_table(
        f"{name} in {bench.precision}: median (lowest-highest) of {bench.rounds} alternating runs "
        f"of {steps} steps",
        ["", "tokens/s", "of the roof", "peak MiB"],
        rows,
    )
    libraries = ", ".join(f"{library} {rate / 1e9:,.0f}" for library, rate in roof.flops.items())
    print(
        f"\nThe roof is {roof.tokens_per_second('single'):,.0f} tokens/s, at the best of these "
        f"GFLOP/s: {libraries}.",
        flush=True,
    )
    return medians


def _speedup(medians: _Medians, mode: str | None) -> float:
    """Beside the eager `mode`; without one, the best of each side."""

    def best(ours: bool) -> float:
        if mode is not None:
            return medians[_Contender(mode, ours)].tokens_per_second
        return max(run.tokens_per_second for key, run in medians.items() if key.ours == ours)

    return best(ours=True) / best(ours=False)


def _memory(medians: _Medians) -> float:
    """In the layout that compares worst, and beside eager modes, which hold no compiler."""
    return max(
        run.peak_mib / medians[_Contender(key.mode)].peak_mib
        for key, run in medians.items()
        if key.ours
    )


def run(bench: Bench) -> None:
    modes = bench.modes
    if bench.device != "cpu" and _doctor(bench)["devices"] < CORES:
        if "single" not in modes:
            raise BenchError(f"--modes {','.join(modes)} needs {CORES} GPUs")
        print(f"With fewer than {CORES} GPUs, only one worker is measured.")
        modes = ["single"]
    results = {name: _measure(bench, name, modes) for name in bench.workloads}
    names = sorted(results)

    def row(ours: str, beside: str, ratio: Callable[[_Medians], float]) -> list[str]:
        return [ours, beside, *(f"{ratio(results[name]):.2f}\u00d7" for name in names)]

    also = [_PEER_NAMES[mode] for mode in modes if mode in bench.compiled]
    compiled = f" (also compiled: {', '.join(also)})" if also else ""
    rows = [row("best layout", f"PyTorch's best mode{compiled}", lambda m: _speedup(m, None))]
    rows += [
        row(LAYOUTS[mode][0], f"its {_PEER_NAMES[mode]}", functools.partial(_speedup, mode=mode))
        for mode in ("tp", "pp", "fsdp")
        if mode in modes
    ]
    rows.append(row("peak memory of a worker", "the same mode's", _memory))
    print_table(
        f"Ratios of the medians, over the modes {', '.join(modes)}; memory in the worst of them",
        ["Ours", "Beside", *names],
        rows,
    )
