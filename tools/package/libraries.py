"""Finds the shared libraries that the programs need from their conda environments."""

import json
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

# Opened at run time, so that no program lists them: MKL's code for each processor, CUDA's parts.
_OPENED = [
    *(f"libmkl_{part}.so.*" for part in ("def", "mc3", "avx2", "avx512", "vml_*")),
    *(f"libmkl_{part}.so.*" for part in ("core", "intel_lp64", "intel_thread", "gnu_thread")),
    "libcaffe2_nvrtc.so",
    "libcudnn_*.so.?",
    "libnvrtc.so.??",
    "libnvrtc-builtins.so.??.?",
]


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    license: str
    license_folder: Path


def _needed(file: Path) -> list[str]:
    return subprocess.check_output(["patchelf", "--print-needed", file], text=True).split()


def _in_wheel(torch: Path) -> set[str]:
    return {file.name for file in (*torch.glob("lib/*"), *torch.parent.glob("nvidia/*/lib/*"))}


def closure(
    programs: Iterable[Path], prefixes: Sequence[Path], torch: Path | None
) -> dict[str, Path]:
    """Each library's file, by the name that it is asked for. The first prefix that has it wins.

    What no prefix has comes with the machine: the C library and the GPU driver. So does
    whatever is in `torch`, the folder of a wheel, or in NVIDIA's wheels beside it.
    """
    folders = [prefix / "lib" for prefix in prefixes]
    pending = [name for program in programs for name in _needed(program)]
    if not torch:
        pending += [file.name for pattern in _OPENED for file in folders[0].glob(pattern)]
    provided = _in_wheel(torch) if torch else set()
    found: dict[str, Path] = {}
    while pending:
        name = pending.pop()
        file = next((folder / name for folder in folders if (folder / name).exists()), None)
        if file and name not in found and name not in provided:
            found[name] = file.resolve()
            pending += _needed(file)
    return found


def packages_of(files: Iterable[Path], prefixes: Sequence[Path], also: set[str]) -> list[Package]:
    """The conda packages that the files come from, and those named in `also`."""
    wanted = set(files)
    packages = {}
    for prefix in reversed(prefixes):
        root = prefix.resolve()
        for record in sorted(prefix.glob("conda-meta/*.json")):
            meta = json.loads(record.read_text())
            if meta["name"] in also or any(root / file in wanted for file in meta["files"]):
                folder = Path(meta.get("extracted_package_dir", prefix)) / "info/licenses"
                packages[meta["name"]] = Package(
                    meta["name"], meta["version"], meta.get("license", "unknown"), folder
                )
    return [packages[name] for name in sorted(packages)]
