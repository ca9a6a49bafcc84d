"""Saving and resharded loading, beside torch.distributed.checkpoint.

Two ranks hold a Llama's fp32 weights and AdamW state. They save it split as for tp=2, and load it
as for pp=2. Both systems sync what they write.
"""

import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tests.bench.harness import Bench, BenchError, built, print_table

RANKS = 2
SLOTS = ("model", "optimizer/exp_avg", "optimizer/exp_avg_sq")


@dataclass(frozen=True)
class Llama:
    vocab: int
    hidden: int
    intermediate: int
    layers: int

    def parameters(self) -> Iterator[tuple[str, int, int, tuple[int, ...]]]:
        """Each parameter's name, tensor-parallel dimension, pipeline stage and shape."""
        h, i = self.hidden, self.intermediate
        yield "embed_tokens", 0, 0, (self.vocab, h)
        for layer in range(self.layers):
            for name, dimension, shape in (
                ("input_layernorm", 0, (h,)),
                ("q_proj", 0, (h, h)),
                ("k_proj", 0, (h, h)),
                ("v_proj", 0, (h, h)),
                ("o_proj", 1, (h, h)),
                ("post_attention_layernorm", 0, (h,)),
                ("gate_proj", 0, (i, h)),
                ("up_proj", 0, (i, h)),
                ("down_proj", 1, (h, i)),
            ):
                yield f"layers.{layer}.{name}", dimension, layer * RANKS // self.layers, shape
        yield "norm", 0, RANKS - 1, (h,)
        yield "lm_head", 0, RANKS - 1, (self.vocab, h)

    def size(self) -> int:
        return sum(math.prod(shape) for *_, shape in self.parameters())


MODELS = {"10M": Llama(7168, 256, 704, 8), "100M": Llama(28672, 768, 2048, 8)}


def _warm_free_memory(folder: Path, size: int) -> None:
    """Fills so much of the page cache from a sparse file, and frees it for the next to take.

    A virtual machine may hand idle free memory back to its host, and is then slow to get it again.
    Whichever operation first fills the page cache would pay: PyTorch's save, but Lockstep's load.
    """
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.truncate(size)
        while file.read(1 << 20):
            pass


class System:
    """The ranks of one system, which answer each line of input with a line of output."""

    def __init__(self, command: list[str], directory: Path, model: Llama, stack: ExitStack):
        directory.mkdir()
        self.directory = directory
        self.stored_bytes = 4 * len(SLOTS) * model.size()
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.ranks = [self.start([*command, str(directory), str(r)], stack) for r in range(RANKS)]
        for slot in SLOTS:
            for name, dimension, stage, shape in model.parameters():
                self.ask(f"tensor {slot}/{name} {dimension} {stage} {' '.join(map(str, shape))}")
        self.state_mib = self.memory_mib("VmRSS")

    @staticmethod
    def start(command: list[str], stack: ExitStack) -> subprocess.Popen[str]:
        pipe = subprocess.PIPE
        rank = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
        stack.callback(rank.kill)
        return rank

    def ask(self, line: str, count: int = RANKS) -> list[str]:
        for rank in self.ranks[:count]:
            print(line, file=rank.stdin, flush=True)
        answers = [rank.stdout.readline() if rank.stdout else "" for rank in self.ranks[:count]]
        if not all(answers):
            raise BenchError(f"a rank of {self.directory.name} stopped at `{line}`")
        return answers

    def memory_mib(self, field: str) -> list[float]:
        reports = [Path(f"/proc/{rank.pid}/status").read_text() for rank in self.ranks]
        return [int(re.findall(rf"{field}:\s*(\d+)", report)[0]) / 1024 for report in reports]

    def reset_peak(self) -> None:
        for rank in self.ranks:
            Path(f"/proc/{rank.pid}/clear_refs").write_text("5")

    def peak_above(self, base: list[float]) -> float:
        return max(peak - low for peak, low in zip(self.memory_mib("VmHWM"), base, strict=True))

    def save(self, step: int) -> None:
        self.ask(f"save {step}")

    def evict(self) -> None:
        for path in self.directory.glob("step-*/*"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def run_round(self) -> None:
        step = len(self.samples["save, s"]) + 1
        self.reset_peak()
        _warm_free_memory(self.directory, self.stored_bytes)
        start = time.perf_counter()
        self.save(step)
        self.samples["save, s"].append(time.perf_counter() - start)
        # Counted from before the first save, so that a buffer kept between saves shows.
        self.samples["memory to save, MiB"].append(self.peak_above(self.state_mib))

        self.evict()
        _warm_free_memory(self.directory, self.stored_bytes)
        before = self.memory_mib("VmRSS")
        self.reset_peak()
        for source in ("disk", "cache"):
            start = time.perf_counter()
            self.ask(f"load {step}")
            self.samples[f"load from {source}, s"].append(time.perf_counter() - start)
        self.samples["memory to load, MiB"].append(self.peak_above(before))

        for folder in self.directory.glob("step-*"):
            shutil.rmtree(folder)
        # So that the next save does not pay for committing these removals.
        folder_fd = os.open(self.directory, os.O_RDONLY)
        os.fsync(folder_fd)
        os.close(folder_fd)

    def median(self, measure: str) -> float:
        return statistics.median(self.samples[measure])


class Lockstep(System):
    def save(self, step: int) -> None:
        stalls, results = zip(*map(str.split, self.ask(f"save {step}")), strict=True)
        self.ask(f"commit {' '.join(results)}", count=1)
        self.samples["stall, s"].append(max(map(float, stalls)))

    def run_round(self) -> None:
        self.samples["memory copy, s"].append(max(map(float, self.ask("copy"))))
        super().run_round()


def _measure(bench: Bench, model: Llama, driver: Path) -> tuple[System, System]:
    peer_command = [sys.executable, "-P", str(Path(__file__).with_name("checkpoint_peer.py"))]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=bench.scratch)))
        ours = Lockstep([str(driver)], scratch / "lockstep", model, stack)
        peer = System(peer_command, scratch / "peer", model, stack)
        bench.alternate({"ours": ours.run_round, "peer": peer.run_round})
        ours.ask("check")
        peer.ask("check")
    return ours, peer


def _ratio(numerators: list[float], denominators: list[float]) -> str:
    return f"{statistics.median(a / b for a, b in zip(numerators, denominators, strict=True)):.2f}"


def _print_model(name: str, ours: System, peer: System) -> None:
    rows = []
    for measure in peer.samples:
        timed = measure.endswith(", s")
        medians = [f"{system.median(measure):.{3 if timed else 0}f}" for system in (ours, peer)]
        ratio = _ratio(peer.samples[measure], ours.samples[measure]) if timed else ""
        rows.append([measure, *medians, ratio])
    stalls, copies = ours.samples["stall, s"], ours.samples["memory copy, s"]
    print_table(
        f"Checkpoints of {name} parameters, for each rank: median of {len(stalls)}",
        ["measure", "Lockstep", "PyTorch", "times as fast"],
        rows,
    )
    print(
        f"\nTraining stalls for {ours.median('stall, s'):.3f} s: {_ratio(stalls, copies)} times a "
        f"memory copy. The first save, which allocates the buffer, stalls for {stalls[0]:.3f} s."
    )


def run(bench: Bench) -> None:
    driver = built("tests/bench", "checkpoint_bench")
    results = []
    for name, model in MODELS.items():
        ours, peer = _measure(bench, model, driver)
        _print_model(name, ours, peer)
        results.append(ours)
    small, large = results
    # Loading takes too little memory at either size for a ratio to mean anything.
    measures = [measure for measure in small.samples if measure != "memory to load, MiB"]
    print_table(
        f"Lockstep's growth for {MODELS['100M'].size() / MODELS['10M'].size():.1f} times the model",
        ["measure", "times"],
        [[m.split(",")[0], f"{large.median(m) / small.median(m):.1f}"] for m in measures],
    )
