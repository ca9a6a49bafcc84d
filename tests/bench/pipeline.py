"""Measured against predicted step time for each schedule on two ranks, and planning times.

A run's own trace gives the costs. `lockstep schedule` turns them into a time for equal stages, and
the optimizer's time is added. What remains is imbalance between the ranks, and overhead.
"""

import functools
import itertools
import json
import statistics
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from tests.bench.harness import (
    LOCKSTEP,
    WARMUP_STEPS,
    Bench,
    Json,
    Workload,
    built,
    output_of,
    print_table,
    step_seconds,
)

_PP = 2
_SCHEDULES = ["afab", "1f1b", "interleaved", "zb-h1", "zbv"]
_COMPUTE = ("forward", "backward", "backward_input", "backward_weight")


@dataclass(frozen=True)
class _Timing:
    """In milliseconds. The first three are for one microbatch on the average rank."""

    forward: float
    backward_input: float
    backward_weight: float
    transfer: float
    optimizer: float
    predicted: float
    measured: float


def _milliseconds(events: Sequence[Json], category: str) -> float:
    return sum(float(event["dur"]) for event in events if event["cat"] == category) / 1000


def _transfer_milliseconds(events: Sequence[Json]) -> float:
    """The usual delay from the end of an action to the start of one that was waiting for it."""

    def unit(event: Json, stage: int) -> tuple[str, int, int, int]:
        return event["cat"], event["args"]["step"], event["args"]["microbatch"], stage

    def end(event: Json) -> float:
        return float(event["ts"] + event["dur"])

    actions = sorted((e for e in events if e["cat"] in _COMPUTE), key=lambda e: (e["pid"], e["ts"]))
    by_unit = {unit(event, event["args"]["stage"]): event for event in actions}
    delays = []
    for before, event in itertools.pairwise(actions):
        if before["pid"] != event["pid"] or event["cat"] == "backward_weight":
            continue
        source_stage = event["args"]["stage"] + (-1 if event["cat"] == "forward" else 1)
        source = by_unit.get(unit(event, source_stage))
        if source and source["pid"] != event["pid"] and end(before) <= end(source):
            delays.append(max(0, event["ts"] - end(source)))
    return statistics.median(delays) / 1000 if delays else 0


def _measure(bench: Bench, workload: Workload, schedule: str) -> _Timing:
    trace = bench.scratch / "trace.json"
    trace.unlink(missing_ok=True)
    job = bench.job(workload, pp=_PP, schedule=schedule)
    # The last traced step also writes the trace, so it is an extra one that is not measured.
    job["training"]["steps"] += 1
    job["trace"] = {"path": str(trace), "first_step": WARMUP_STEPS + 1, "steps": bench.steps + 1}
    measured = 1000 * statistics.mean(step_seconds(bench.train(job))[:-1])
    events = [
        event
        for event in json.loads(trace.read_text())["traceEvents"]
        if event["ph"] == "X" and event["args"]["step"] < job["training"]["steps"]
    ]

    microbatches = workload["global_batch"] // workload["micro_batch"]
    forward, backward, inputs, weights = (
        _milliseconds(events, category) / (bench.steps * _PP * microbatches)
        for category in _COMPUTE
    )
    # A schedule that does not split the backward pass uses only the sum of its halves.
    costs = (forward, inputs + backward / 2, weights + backward / 2, _transfer_milliseconds(events))
    optimizer = _milliseconds(events, "optimizer") / (bench.steps * _PP)
    shape = [f"--schedule={schedule}", f"--pp={_PP}", f"--microbatches={microbatches}"]
    plan = output_of(LOCKSTEP, "schedule", *shape, "--costs", ",".join(map(str, costs)), "--json")
    return _Timing(*costs, optimizer, json.loads(plan)["step_time"] + optimizer, measured)


def _row(schedule: str, timings: Sequence[_Timing]) -> list[str]:
    medians = (statistics.median(column) for column in zip(*map(astuple, timings), strict=True))
    ratio = statistics.median(timing.measured / timing.predicted for timing in timings)
    return [schedule, *(f"{value:.2f}" for value in medians), f"{ratio:.2f}"]


def _print_planning_times(bench: Bench) -> None:
    program = built("tests/bench", "plan_bench")
    runs = [json.loads(output_of(program)) for _ in range(bench.rounds)]
    print_table(
        f"Planning pp={runs[0]['pp']} with {runs[0]['microbatches']} microbatches, "
        f"median of {bench.rounds}",
        ["schedule", "seconds"],
        [
            [schedule, f"{statistics.median(run['seconds'][schedule] for run in runs):.3f}"]
            for schedule in _SCHEDULES
        ],
    )


def run(bench: Bench) -> None:
    for name, workload in bench.workloads.items():
        timings = bench.alternate(
            {s: functools.partial(_measure, bench, workload, s) for s in _SCHEDULES}
        )
        print_table(
            f"Schedules on {name} at pp={_PP}: milliseconds, median of {bench.rounds}",
            ["schedule", "F", "B", "W", "transfer", "optimizer", "predicted", "measured", "ratio"],
            [_row(schedule, timings[schedule]) for schedule in _SCHEDULES],
        )
    _print_planning_times(bench)
