"""Runs the other trainers, whose processes can stay between rounds: they are slow to start."""

from __future__ import annotations

import functools
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.bench.harness import (
    CORES,
    IN_CHECKOUT,
    ROOT,
    TIMEOUT_SECONDS,
    Bench,
    BenchError,
    Json,
    output_of,
)

# After their last work, OpenMP's threads spin for 0.2 s, on a core that the next contender needs.
_SETTLE_SECONDS = 0.25


@functools.cache
def _environment(name: str) -> Path:
    return Path(output_of(ROOT / "dev", "environment", name).strip())


def _interpreter(device: str) -> tuple[str | Path, dict[str, str]]:
    """The Python to run, and the variables that give it a compiler."""
    if not IN_CHECKOUT:
        return sys.executable, {}
    compilers = _environment("cpu") / "bin"
    variables = {
        "CC": str(compilers / "x86_64-conda-linux-gnu-gcc"),
        "CXX": str(compilers / "x86_64-conda-linux-gnu-g++"),
        # Kept, so that only the first run compiles.
        "TORCHINDUCTOR_CACHE_DIR": str(compilers.parents[2] / "inductor"),
    }
    if device == "cpu":
        return sys.executable, variables | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return _environment("peer-cuda") / "bin/python", variables


class Peer:
    """One program on one workload. It starts at the first measurement, and idles between them."""

    def __init__(
        self, bench: Bench, module: str, workload: str, *options: str, ranks: int = 1
    ) -> None:
        self._bench = bench
        self._ranks = ranks
        self._arguments = [
            f"tests.bench.{module}",
            workload,
            *options,
            f"--threads={CORES // ranks}",
            f"--device={bench.device}",
        ]
        self._processes: list[subprocess.Popen[bytes]] = []
        self._log = Path()

    def __enter__(self) -> Peer:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _start(self) -> None:
        folder = Path(tempfile.mkdtemp(dir=self._bench.scratch))
        self._log = folder / "log"
        python, compiler = _interpreter(self._bench.device)
        variables = {
            **compiler,
            **os.environ,
            "OMP_NUM_THREADS": str(CORES // self._ranks),
            "WORLD_SIZE": str(self._ranks),
        }
        with self._log.open("a") as log:
            for rank in range(self._ranks):
                self._processes.append(
                    subprocess.Popen(
                        [python, "-m", *self._arguments, f"--serve={folder / 'store'}"],
                        cwd=ROOT,
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=log,
                        bufsize=0,
                        env=variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    )
                )

    def _failure(self, what: str) -> BenchError:
        self.stop()
        log = self._log.read_text(errors="replace")[-4000:]
        return BenchError(f"{' '.join(self._arguments)} {what}:\n{log}")

    def measure(self, steps: int) -> list[Json]:
        """Gives each rank's figures for so many more steps."""
        if not self._processes:
            self._start()
        outputs = []
        for process in self._processes:
            assert process.stdin and process.stdout
            try:
                process.stdin.write(b"%d\n" % steps)
            except BrokenPipeError:
                raise self._failure("ended") from None
            outputs.append(process.stdout)
        figures = []
        while outputs:
            ready, _, _ = select.select(outputs, [], [], TIMEOUT_SECONDS)
            if not ready:
                raise self._failure(f"ran for over {TIMEOUT_SECONDS} s")
            line = ready[0].readline()
            if not line:
                raise self._failure("ended")
            if line.startswith(b"{"):  # Gloo writes there too.
                figures.append(json.loads(line))
                outputs.remove(ready[0])
        if self._bench.device != "cpu":
            self.stop()  # The next contender needs the GPUs' memory.
        elif self._ranks == 1:
            time.sleep(_SETTLE_SECONDS)
        return figures

    def stop(self) -> None:
        while self._processes:
            with self._processes.pop() as process:
                process.kill()
