"""Programs that run in the background of a measurement."""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tests.bench.harness import LOCKSTEP, BenchError

_PATIENCE_SECONDS = 120


@contextlib.contextmanager
def running(log: Path, *command: str | Path | int) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a program for the length of a `with`, and appends its output to `log`."""
    with (
        log.open("ab") as output,
        subprocess.Popen([str(word) for word in command], stdout=output, stderr=output) as child,
    ):
        try:
            yield child
        finally:
            child.terminate()  # Not killed, so that torchrun takes its workers with it.
            try:
                child.wait(_PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()


def await_value[T](log: Path, probe: Callable[[], T | None], interval: float = 0.05) -> T:
    """Asks until `probe` gives something."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise BenchError(f"nothing came in {_PATIENCE_SECONDS} s:\n{log.read_text()[-4000:]}")
        time.sleep(interval)
    return value


@contextlib.contextmanager
def controller(scratch: Path) -> Iterator[tuple[str, Path]]:
    """A controller on a free port, with its state on disk. Gives its address and its log."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    log = folder / "log"
    flags = ["--listen=127.0.0.1:0", f"--state-dir={folder}", "--rendezvous-ports=19000-19999"]
    with running(log, LOCKSTEP.with_name("lockstep-controller"), *flags, "--quiet"):
        address = await_value(log, lambda: log.read_text().partition("Listening on ")[2])
        yield address.split()[0], log
