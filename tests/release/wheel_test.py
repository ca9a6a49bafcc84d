"""What building for a wheel refuses, and how its archive finds one. The wheels are fakes.

Run it through `./dev try`.
"""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from tools.package.main import ROOT, copy_benchmark, write_launcher


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


class WheelTest(unittest.TestCase):
    def setUp(self):
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory(" x"))).resolve()
        worker = self.scratch / "lockstep-worker"
        worker.write_text('#!/bin/sh\necho "$LD_LIBRARY_PATH" "$@"\n')
        worker.chmod(0o755)
        write_launcher(worker, "2.11.0")

    def wheel(self, version, cuda):
        site = Path(tempfile.mkdtemp(dir=self.scratch))
        for name in ["torch/__init__.py", "torch/include/ATen/ATen.h", "nvidia/cu13/lib/library"]:
            (site / name).parent.mkdir(parents=True)
            (site / name).touch()
        (site / "torch/version.py").write_text(
            f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\n"
        )
        return site / "torch"

    def launch(self, **variables):
        link = Path(tempfile.mkdtemp(dir=self.scratch), "link")
        link.symlink_to(self.scratch / "lockstep-worker")
        path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        return run(link, "two words", env={"PATH": path, **variables})

    def test_the_build_refuses_what_it_cannot_use(self):
        for folder, reason in [
            (self.scratch, "not the torch/ folder"),
            (self.wheel("2.9.1+cu130", "13.0"), "2.9.1+cu130, not 2.10 or 2.11"),
            (self.wheel("2.12.0+cu130", "13.0"), "not 2.10 or 2.11"),
            (self.wheel("2.11.0+cpu", None), "without CUDA"),
            (self.wheel("2.10.0+cu128", "12.8"), "is for CUDA 12.8"),
            (self.wheel("2.10.0+cu130", "13.0"), "libtorch_cuda.so"),
        ]:
            result = run(ROOT / "dev", "package", "--cuda", "--torch", folder)
            self.assertEqual(result.returncode, 1, reason)
            self.assertIn(reason, result.stderr)
        self.assertEqual(run(ROOT / "dev", "build", "--torch", self.scratch).returncode, 2)

    def test_the_worker_finds_the_wheel_of_python_unless_it_is_told_another(self):
        pythons, told = self.wheel("2.11.0+cu130", "13.0"), self.wheel("2.11.0", "13.1")
        for torch, variables in [(pythons, {}), (told, {"LOCKSTEP_TORCH": told})]:
            result = self.launch(PYTHONPATH=pythons.parent, LD_LIBRARY_PATH="/theirs", **variables)
            expected = f"{torch}/lib:{torch.parent}/nvidia/cu13/lib:/theirs two words\n"
            self.assertEqual(result.stdout, expected, result.stderr)

    def test_the_worker_refuses_any_other_pytorch(self):
        for torch, reason in [
            ("", "no python3 on PATH has PyTorch"),
            (self.scratch, "has no version.py"),
            (self.wheel("2.10.0+cu130", "13.0"), "is 2.10.0+cu130 for CUDA 13.0."),
            (self.wheel("2.11.0+cu128", "12.8"), "for CUDA 12.8."),
            (self.wheel("2.11.0+cpu", None), "without CUDA."),
        ]:
            result = self.launch(LOCKSTEP_TORCH=torch)
            self.assertEqual((result.returncode, result.stdout), (1, ""), reason)
            self.assertIn(reason, result.stderr)

    def test_the_benchmark_starts_without_the_checkout(self):
        copy_benchmark(self.scratch)
        result = run(sys.executable, "-m", "tests.bench.main", cwd=self.scratch, env={})
        self.assertIn("has no PyTorch", result.stderr)
