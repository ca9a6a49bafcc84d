"""Makes the release archive from built programs. Run it through `./dev package`."""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tools.package.libraries import Package, closure, packages_of

ROOT = Path(__file__).resolve().parents[2]
_PROGRAMS = ["lockstep", "lockstep-controller", "lockstep-worker"]
# These keep their places, so that links between pages and the examples' paths still lead somewhere.
_COPIED = ["README.md", "docs", "proto", "deploy"]
# What only a checkout can use, and what trying the deployments in one leaves there.
_LEFT_OUT = shutil.ignore_patterns(
    "BUILD.bazel", "environments", "custom_worker", "secrets", "shared", "state"
)
_COMPILED_IN = {"cli11", "nlohmann_json"}


def _set_search_path(file: Path, path: str) -> None:
    # Unlike RUNPATH, RPATH comes before a user's LD_LIBRARY_PATH, which may have another libtorch.
    subprocess.run(["patchelf", "--force-rpath", "--set-rpath", path, file], check=True)


def _copy_libraries(libraries: dict[str, Path], folder: Path) -> None:
    folder.mkdir()
    copies: dict[Path, str] = {}
    for name, source in sorted(libraries.items()):
        if first := copies.get(source):
            (folder / name).symlink_to(first)  # Or the library would be loaded twice.
            continue
        copies[source] = name
        shutil.copy(source, folder / name)
        search_path = subprocess.check_output(["patchelf", "--print-rpath", source], text=True)
        entries = search_path.strip().split(":")
        beside = {"$ORIGIN", "$ORIGIN/", "$ORIGIN/."} & set(entries)
        if not beside or any(entry.startswith("/") for entry in entries):
            _set_search_path(folder / name, "$ORIGIN")


def _write_notices(packages: Sequence[Package], folder: Path) -> None:
    folder.mkdir()
    lines = ["The programs use these packages from conda-forge, each under its own licence.", ""]
    for package in packages:
        lines.append(f"{package.name} {package.version}: {package.license}")
        if package.license_folder.is_dir():
            shutil.copytree(package.license_folder, folder / package.name)
    (folder / "README.txt").write_text("\n".join(lines) + "\n")


def _assemble(tree: Path, programs: Path, prefixes: Sequence[Path]) -> None:
    (tree / "bin").mkdir(parents=True)
    for name in _PROGRAMS:
        shutil.copy(programs / name, tree / "bin")
        _set_search_path(tree / "bin" / name, "$ORIGIN/../lib")
    libraries = closure((programs / name for name in _PROGRAMS), prefixes)
    _copy_libraries(libraries, tree / "lib")
    _write_notices(packages_of(libraries.values(), prefixes, _COMPILED_IN), tree / "licenses")
    for name in _COPIED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, tree / name, ignore=_LEFT_OUT)
        else:
            shutil.copy(ROOT / name, tree)


def _without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    mode = entry.mode & 0o755 | 0o444
    return entry.replace(uid=0, gid=0, uname="", gname="", mode=mode, deep=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", choices=["cpu", "cuda"])
    parser.add_argument("programs", type=Path, help="the folder that they are in")
    parser.add_argument("prefixes", type=Path, nargs="+", help="environments, in order of search")
    arguments = parser.parse_args()

    banner = subprocess.check_output([arguments.programs / "lockstep", "--version"], text=True)
    name = f"lockstep-{banner.split()[-1]}-{arguments.variant}-linux-x86_64"
    archive = ROOT / "out" / f"{name}.tar.gz"
    with tempfile.TemporaryDirectory(prefix="package-", dir=archive.parent) as scratch:
        tree, draft = Path(scratch, name), Path(scratch, archive.name)
        _assemble(tree, arguments.programs, arguments.prefixes)
        with tarfile.open(draft, "w:gz", compresslevel=2) as tar:
            tar.add(tree, name, filter=_without_owner)
        draft.replace(archive)
    print(archive)
    return 0


if __name__ == "__main__":
    sys.exit(main())
