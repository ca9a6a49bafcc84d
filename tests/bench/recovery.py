"""Time from killing a worker to the next new step, beside torchrun; and waiting for grants."""

import contextlib
import datetime
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.bench import daemons
from tests.bench.harness import LOCKSTEP, Bench, Json, Workload, output_of, print_table

ONE_LAYER: Workload = {
    "hidden": 64,
    "intermediate": 128,
    "layers": 1,
    "heads": 4,
    "kv_heads": 2,
    "vocab": 256,
    "sequence": 32,
    "micro_batch": 2,
    "global_batch": 4,
}
SAVE_EVERY = 10
STEPS_BEFORE_KILL = 25
GRANT_SECONDS = 5


def engine_of(daemon: int) -> int:
    children = Path(f"/proc/{daemon}/task/{daemon}/children").read_text().split()
    names = {Path(f"/proc/{pid}/comm").read_text().strip(): int(pid) for pid in children}
    return names["lockstep-engine"]


def lockstep_seconds(bench: Bench, engines: tuple[int, ...] = ()) -> float:
    """Two ranks and a spare. Kills the `engines` of those ranks, or else rank 1's whole worker."""
    with daemons.controller(bench.scratch) as (address, log), contextlib.ExitStack() as stack:

        def ask(*words: str | Path) -> list[Json]:
            output = output_of(LOCKSTEP, *words, "--json", "--controller", address)
            return [json.loads(line) for line in output.splitlines()]

        command = (LOCKSTEP.with_name("lockstep-worker"), "--controller", address, "--threads", "1")
        workers = [
            stack.enter_context(daemons.running(log, *command, "--name", i)) for i in range(3)
        ]
        daemons.await_value(log, lambda: len(ask("workers")[0]["workers"]) == len(workers))
        job = bench.job(ONE_LAYER, dp=2)
        job["training"]["steps"] = 1_000_000
        job["checkpoint"] = {"directory": str(log.with_name("run")), "every_steps": SAVE_EVERY}
        path = log.with_name("job.json")
        path.write_text(json.dumps(job))
        job_id = ask("submit", path)[0]["id"]
        daemons.await_value(log, lambda: ask("status", job_id)[0]["step"] >= STEPS_BEFORE_KILL)
        daemons_by_rank = [
            workers[int(rank["worker"])].pid for rank in ask("status", job_id)[0]["ranks"]
        ]
        victims = [engine_of(daemons_by_rank[rank]) for rank in engines] or [daemons_by_rank[1]]

        killed = time.time()
        for victim in victims:
            with contextlib.suppress(ProcessLookupError):  # Its daemon may have been faster.
                os.kill(victim, signal.SIGKILL)

        def next_new_step() -> float | None:
            events = ask("status", job_id)[0]["events"]
            starts = [event["time"] for event in events if event["kind"] == "KIND_STARTED"]
            start = datetime.datetime.fromisoformat(starts[-1]).timestamp()
            # Steps that are only run again keep their first metrics.
            ends = (step["time"] for step in ask("metrics", job_id))
            return next((end for end in ends if end > start > killed - 0.001), None)

        time.sleep(1)  # Asking takes cores from what is measured.
        seconds = daemons.await_value(log, next_new_step, interval=0.5) - killed
        ask("cancel", job_id, "--force")
        return seconds


def torchrun_seconds(bench: Bench) -> float:
    """torchrun has no spares: it starts both ranks anew."""
    folder = Path(tempfile.mkdtemp(dir=bench.scratch))
    log, record = folder / "log", folder / "steps.jsonl"
    record.touch()

    def steps(restart: int) -> list[Json]:
        lines = record.read_text().split("\n")[:-1]
        return [step for step in map(json.loads, lines) if step["restart"] == restart]

    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    flags = ["--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    script = ["-m", "tests.bench.recovery_peer", json.dumps(ONE_LAYER), str(folder)]
    with daemons.running(log, *launcher, *flags, *script, SAVE_EVERY):
        victim = daemons.await_value(log, lambda: steps(0)[STEPS_BEFORE_KILL:])[0]["pid"]
        killed = time.time()
        os.kill(victim, signal.SIGKILL)
        new = daemons.await_value(
            log, lambda: [step for step in steps(1) if step["step"] > len(steps(0))], interval=0.5
        )
        return float(new[0]["time"] - killed)


def grant_row(bench: Bench, name: str, workload: Workload) -> list[str]:
    job = bench.job(workload, dp=2)
    trial = bench.train(job)
    job["training"]["steps"] = max(
        10, round(GRANT_SECONDS / (trial[-1]["time"] - trial[-2]["time"]))
    )
    steps = bench.train(job)
    seconds = steps[-1]["time"] - steps[0]["time"]
    waited = sum(step["grant_wait_seconds"] for step in steps[1:])
    milliseconds = 1000 * seconds / (len(steps) - 1)
    return [name, str(len(steps)), f"{milliseconds:.1f}", f"{waited / seconds:.3%}"]


def run(bench: Bench) -> None:
    results = bench.alternate(
        {
            "Lockstep": lambda: lockstep_seconds(bench),
            "Lockstep, only its engine": lambda: lockstep_seconds(bench, engines=(1,)),
            "Lockstep, every engine": lambda: lockstep_seconds(bench, engines=(0, 1)),
            "torchrun": lambda: torchrun_seconds(bench),
        }
    )
    peer = statistics.median(results["torchrun"])
    print_table(
        "Seconds from kill -9 of a rank to the end of a step that had not been finished before; "
        f"dp=2, one layer, a save every {SAVE_EVERY} steps "
        "(goal: at most 0.5, and 0.25 of torchrun's)",
        ["Launcher", "Median", "Range", "Ratio"],
        [
            [
                name,
                f"{statistics.median(times):.3f}",
                f"{min(times):.3f}-{max(times):.3f}",
                f"{statistics.median(times) / peer:.3f}",
            ]
            for name, times in results.items()
        ],
    )
    # The shorter a step, the more it depends on grants.
    workloads = {"one layer": ONE_LAYER} | dict(list(bench.workloads.items())[:1])
    print_table(
        "Share of training's time in which a rank waited for a grant, with dp=2 (goal: under 0.5%)",
        ["Workload", "Steps", "ms a step", "Waiting"],
        [grant_row(bench, name, workload) for name, workload in workloads.items()],
    )
