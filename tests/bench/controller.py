"""How quickly a controller answers GetJob while 1,024 simulated workers train."""

import json

from tests.bench import daemons
from tests.bench.harness import Bench, built, output_of, print_table
from tests.bench.recovery import ONE_LAYER

WORKERS = 1024
STEP_MILLISECONDS = 1000
SECONDS = 10


def run(bench: Bench) -> None:
    program = built("tests/bench", "controller_bench")
    rows = []
    for jobs in (1, 128):
        ranks = WORKERS // jobs
        job = bench.job(ONE_LAYER | {"global_batch": ranks, "micro_batch": 1}, dp=ranks)
        job["training"]["steps"] = 1_000_000
        with daemons.controller(bench.scratch) as (address, _):
            load = (json.dumps(job), WORKERS, jobs, STEP_MILLISECONDS, SECONDS)
            result = json.loads(output_of(program, address, *load))
        times = [f"{result[key]:.1f}" for key in ("median_ms", "p99_ms", "max_ms")]
        rows.append([f"{jobs} x {ranks}", str(result["steps"]), str(result["calls"]), *times])
    print_table(
        f"GetJob in ms, over {SECONDS} s in which {WORKERS} workers on the same cores each report"
        f" a step every {STEP_MILLISECONDS} ms (goal: 99th percentile under 50)",
        ["Jobs x ranks", "Steps", "Calls", "Median", "99th percentile", "Longest"],
        rows,
    )
