"""What the benchmarks share: the processor, fresh processes, timing, and verdicts."""

import contextlib
import multiprocessing
import os
import platform
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
EXECUTABLE = str(Path(sys.executable).with_name("export-pipeline"))
_FLAGS = (
    "avx2",
    "f16c",
    "avx_vnni",
    "avx512f",
    "avx512_vnni",
    "avx512_bf16",
    "avx512_fp16",
    "amx_bf16",
)


def cpu_flags() -> list[str]:
    """Those that decide how fast narrow types are."""
    words = set(_cpu_info().split())
    return [flag for flag in _FLAGS if flag in words]


def has_bfloat16() -> bool:
    return bool({"avx512_bf16", "amx_bf16"} & set(cpu_flags()))


def processor() -> str:
    name = re.search(r"model name\s*: (.*)", _cpu_info())
    flags = " ".join(cpu_flags()) or "none"
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores; flags: {flags}"


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def run_command(arguments: list[str], folder: str) -> tuple[float, int]:
    """Seconds, and the most bytes that any one process of the command held."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        command = psutil.Popen(
            [EXECUTABLE, *arguments], cwd=folder, stdout=log, stderr=subprocess.STDOUT
        )
        while command.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [command, *command.children(recursive=True)]
                peak = max(peak, *(process.memory_info().rss for process in family))
            time.sleep(0.5)
        if command.returncode:
            log.seek(0)
            raise RuntimeError(f"{arguments} exited with {command.returncode}:\n{log.read()}")
    return time.perf_counter() - started, peak


def in_turns(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median of each round's ratio, as the machine's speed drifts. Round 0 warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    draw = random.Random(0)
    for _ in range(rounds + 1):
        for name in draw.sample(list(works), len(works)):
            seconds[name].append(seconds_of(works[name]))
    base = seconds["float32"][1:]
    print(f"float32 takes {statistics.median(base) * 1000:.0f} ms")
    return {
        name: statistics.median(ours / theirs for ours, theirs in zip(times[1:], base, strict=True))
        for name, times in seconds.items()
    }


def memory_megabytes(field: str = "VmRSS") -> float:
    """This process's resident memory, or with `VmHWM` its peak."""
    line = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(line[1]) * 1024 / 1e6


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def judge(what: str, figure: float, *, at_most: float = 0, at_least: float = 0) -> None:
    met = figure <= at_most if at_most else figure >= at_least
    goal = f"<= {at_most:g}" if at_most else f">= {at_least:g}"
    print(f"  {what}: {figure:.3g} (goal {goal}: {'met' if met else 'MISSED'})", flush=True)


def _cpu_info() -> str:
    file = Path("/proc/cpuinfo")
    return file.read_text() if file.exists() else ""
