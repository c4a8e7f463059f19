"""A port through the command, against copying the model; and loading a port in Python."""

import argparse
import gc
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measuring import EXECUTABLE, folder_bytes, in_fresh_process, judge
from benchmarks.streaming import make_model

_RAM_DISK = Path("/dev/shm")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a SavedModel to use in place of a made-up one")
    parser.add_argument("--folders", type=Path, nargs="*", help="on the disks to try")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(argv)
    usual = filter(Path.is_dir, [Path(tempfile.gettempdir()), _RAM_DISK])
    with tempfile.TemporaryDirectory() as name:
        small, large = Path(name, "small"), options.model or Path(name, "large")
        for storage, ratio in in_fresh_process(_load_ratios, small).items():
            judge(f"tf.saved_model.load at {storage}, over the source's", ratio, at_most=2)
        if not options.model:
            in_fresh_process(make_model, large, 2)
        for folder in usual if options.folders is None else options.folders:
            with tempfile.TemporaryDirectory(dir=folder) as home:
                print(f"{folder}: {folder_bytes(large) / 2**30:.2f} GiB")
                source = shutil.copytree(large, Path(home, "source"))
                _against_copy(source, small / "tiny", Path(home, "target"), options.repeats)
    return 0


def _against_copy(source: Path, tiny: Path, target: Path, repeats: int) -> None:
    """Start-up is what the same command takes for a tiny model.

    A virtual machine fills pages that were just freed faster than others. An export's start-up
    outlasts that, so `cp` follows a start-up too.
    """
    flags = ["--precision=float16", "--verify=none"]
    commands = {
        "start-up": [EXECUTABLE, "export", tiny, target, *flags],
        "cp": ["cp", "-r", "--reflink=never", source, target],
        "export": [EXECUTABLE, "export", source, target, *flags],
    }
    runs: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, words in commands.items():
            runs[name].append(_seconds(words))
            shutil.rmtree(target)
    for name, found in runs.items():
        print(f"  {name:9}", *(f"{one:6.2f} s" for one in found))
    seconds = {name: statistics.median(found) for name, found in runs.items()}
    ratio = (seconds["export"] - seconds["start-up"]) / seconds["cp"]
    judge("export, start-up aside, over cp + sync", ratio, at_most=2)


def _seconds(words: Sequence[str | Path]) -> float:
    """Until all is on disk."""
    os.sync()
    started = time.perf_counter()
    subprocess.run(words, check=True, capture_output=True)
    os.sync()
    return time.perf_counter() - started


def _load_ratios(folder: Path) -> dict[str, float]:
    """In CPU time, for the worst kind of model: 100 matrices, and little else to load."""
    import tensorflow as tf

    from export_pipeline.transforms.precision.apply import apply_plan
    from export_pipeline.transforms.precision.port import Port

    def save(name: str, count: int) -> None:
        net = tf.Module()
        net.kernels = [tf.Variable(tf.random.normal([80, 80], seed=n)) for n in range(count)]
        serve = tf.function(lambda x: tf.add_n([x @ kernel for kernel in net.kernels]))
        signature = serve.get_concrete_function(tf.TensorSpec([None, 80]))
        tf.saved_model.save(net, str(folder / name), signature)

    def seconds(name: str) -> float:
        gc.collect()  # Or one load pays for the last one's garbage.
        started = time.process_time()
        tf.saved_model.load(str(folder / name))
        return time.process_time() - started

    save("tiny", 1)
    save("source", 100)
    ratios = {}
    for storage in ("float16", "bfloat16", "int8", "int10"):
        planner, _ = Port(folder / "source", "auto").prepare()
        plan = planner.plan("auto", dict.fromkeys(planner.candidates, (storage, "")))
        apply_plan(planner.draft, plan, folder / storage)
        ratios[storage] = statistics.median(seconds(storage) / seconds("source") for _ in range(21))
    return ratios


if __name__ == "__main__":
    sys.exit(main())
