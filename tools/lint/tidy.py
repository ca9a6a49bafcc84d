"""Runs clang-tidy, skipping the sources that have passed before in any checkout."""

import functools
import hashlib
import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tools.lint.compile_commands import CompileCommand, compile_commands
from tools.lint.precompile import groups, precompile
from tools.lint.sources import ROOT, included, project_files


@functools.cache
def _toolchain_flags(compiler: str) -> list[str]:
    """Points clang at the C and C++ libraries that the build's GCC uses."""
    sysroot = subprocess.check_output([compiler, "-print-sysroot"], text=True).strip()
    command = [compiler, "-E", "-v", "-xc++", os.devnull]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    search_list = log.split("<...> search starts here:")[1].split("End of search list")[0]
    folders = [line.strip() for line in search_list.splitlines() if "/include/c++" in line]
    return [f"--sysroot={sysroot}", "-nostdinc++", *(f"-isystem{folder}" for folder in folders)]


def _fingerprint(source: Path, command: CompileCommand, version: str) -> str:
    """Covers everything that decides the result, and not where the checkout is."""
    headers = included(ROOT / source, command.header_folders)
    files = {str(source): ROOT / source} | {name: path for name, path in headers.items() if path}
    for folder in source.parents:
        if (config := ROOT / folder / ".clang-tidy").is_file():
            files[str(folder / config.name)] = config
    digests = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}
    facts = [version, command.compiler, command.flags, sorted(digests.items())]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _sources_for(files: Sequence[Path]) -> list[Path]:
    """A header is checked as part of a source that includes it."""
    sources = {file for file in files if file.suffix == ".cc"}
    everything = [file for file in project_files() if file.suffix == ".cc"]
    for header in (file for file in files if file.suffix in (".cu", ".h")):
        candidates = (*sorted(sources), *sorted(everything, key=lambda f: f.stem != header.stem))
        users = (file for file in candidates if str(header) in included(ROOT / file, [ROOT]))
        if user := next(users, None):
            sources.add(user)
    return sorted(sources)


def _clang_flags(command: CompileCommand) -> list[str]:
    return [*_toolchain_flags(command.compiler), *command.local_flags, "-w"]


def _check(source: Path, flags: Sequence[str]) -> bool:
    result = subprocess.run(
        ["clang-tidy", "--quiet", source, "--", *flags], cwd=ROOT, capture_output=True, text=True
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, end="", flush=True)
    return result.returncode == 0


def run(files: Sequence[Path], cache: Path) -> bool:
    sources = _sources_for(files)
    commands = compile_commands(sources) if sources else {}
    for source in sources:
        if source not in commands:
            print(f"{source}: no Bazel target compiles this file", flush=True)
    banner = subprocess.check_output(["clang-tidy", "--version"], text=True)
    version = next(line for line in banner.splitlines() if "version" in line)
    cache.mkdir(parents=True, exist_ok=True)
    keys = {source: _fingerprint(source, command, version) for source, command in commands.items()}
    pending = {source: commands[source] for source in keys if not (cache / keys[source]).exists()}

    def check(source: Path, shared: Future[list[str]]) -> bool:
        command = commands[source]
        passed = _check(source, [*_clang_flags(command), *shared.result()])
        if passed and keys[source] == _fingerprint(source, command, version):  # Not edited since.
            (cache / keys[source]).touch()
        return passed

    with (
        tempfile.TemporaryDirectory(prefix="lint-") as scratch,
        ThreadPoolExecutor(max_workers=len(os.sched_getaffinity(0))) as pool,
    ):
        # All are queued before any check, so no check waits for one that has yet to start.
        shared: dict[Path, Future[list[str]]] = {}
        for group in groups(pending):
            flags = _clang_flags(commands[group.sources[0]])
            folder = Path(tempfile.mkdtemp(dir=scratch))
            header = pool.submit(precompile, group.headers, flags, folder)
            shared |= dict.fromkeys(group.sources, header)
        results = list(pool.map(check, shared, shared.values()))
    return all(results) and len(commands) == len(sources)
