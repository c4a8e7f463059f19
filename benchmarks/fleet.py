"""A fleet of small builders in one run, against one plain `tf.saved_model.save` script for each."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.measuring import EXECUTABLE, judge

_SECONDS_BETWEEN_SAMPLES = 1.0

_BUILDER = """
import sys

import numpy as np
import tensorflow as tf


class Net(tf.Module):
    def __init__(self, seed):
        random = np.random.default_rng(seed)
        shapes = [(32, 128), (128, 128), (128, 10)]
        self.kernels = [tf.Variable(random.normal(0, 0.1, s).astype("float32")) for s in shapes]

    @tf.function(input_signature=[tf.TensorSpec([None, 32], name="x")])
    def __call__(self, x):
        for kernel in self.kernels:
            x = tf.tanh(x @ kernel)
        return x


def build(seed):
    return Net(seed)


if __name__ == "__main__":
    net = build(int(sys.argv[1]))
    tf.saved_model.save(net, f"plain/{sys.argv[1]}", net.__call__)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    """Of the whole process tree, with shared pages counted once."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exports", type=int, default=40)
    parser.add_argument(
        "--scale", type=int, default=10, help="the larger run's multiple; 1 skips it"
    )
    parser.add_argument("--scripts", type=int, default=8, help="how many plain scripts to time")
    options = parser.parse_args(argv)
    count = options.exports
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "net.py").write_text(_BUILDER)
        plain = [[sys.executable, "net.py", str(seed)] for seed in range(options.scripts)]
        script = statistics.median(_measure(command, folder).seconds for command in plain)
        print(f"one plain script: {script:.2f} s (median of {options.scripts})")

        fleet = _run(folder, count, "published")
        speedup = count * script / fleet.seconds
        _show(f"{count} exports", fleet)
        judge(f"speed over {count} scripts in turn", speedup, at_least=5)

        unchanged = min(
            (_run(folder, count, "unchanged") for _ in range(3)), key=lambda c: c.seconds
        )
        share = unchanged.seconds / script
        print(f"{count} unchanged exports: {unchanged.seconds:.2f} s (best of 3)")
        judge("time over one script's", share, at_most=0.25)

        if options.scale > 1:
            larger = _run(folder, count * options.scale, "published")
            longer, heavier = larger.seconds / fleet.seconds, larger.peak_bytes / fleet.peak_bytes
            _show(f"{count * options.scale} exports", larger)
            judge("time over the smaller run's", longer, at_most=options.scale)
            judge("memory over the smaller run's, with 10% for sampling", heavier, at_most=1.1)
    return 0


def _run(folder: Path, count: int, status: str) -> Cost:
    """Exports at float16 with the gate on, and checks that every export has this status."""
    config = {
        "output": f"serving-{count}",
        "defaults": {"source": "net.py:build", "precision": "float16", "depends_on": []},
        "exports": [{"name": f"net-{seed}", "args": {"seed": seed}} for seed in range(count)],
    }
    (folder / "fleet.yaml").write_text(json.dumps(config))
    cost = _measure([EXECUTABLE, "run", "fleet.yaml", "--json"], folder, status == "published")
    statuses = [
        result["status"] for result in json.loads((folder / "stdout").read_text())["exports"]
    ]
    if statuses != [status] * count:
        raise RuntimeError(f"Expected every export to be {status}: {statuses}")
    return cost


def _measure(command: list[str], folder: Path, memory: bool = False) -> Cost:
    peak, started, cpu_before = 0, time.perf_counter(), _cpu_of_children()
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        process = subprocess.Popen(command, cwd=folder, stdout=stdout, stderr=stderr)
    while memory and process.poll() is None:
        peak = max(peak, _memory_of_tree(process.pid))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_BETWEEN_SAMPLES)
    if process.wait():
        raise RuntimeError(f"{command} failed:\n{(folder / 'stderr').read_text()}")
    return Cost(time.perf_counter() - started, _cpu_of_children() - cpu_before, peak)


def _cpu_of_children() -> float:
    times = psutil.Process().cpu_times()
    return times.children_user + times.children_system


def _memory_of_tree(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                found = process.memory_full_info()
                total += getattr(found, "pss", found.uss)
    return total


def _show(what: str, cost: Cost) -> None:
    print(
        f"{what}: {cost.seconds:.1f} s, {cost.cpu_seconds:.1f} CPU s, "
        f"{cost.peak_bytes / 1e6:.0f} MB at the peak"
    )


if __name__ == "__main__":
    sys.exit(main())
