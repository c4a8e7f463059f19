"""Porting a large model, against copying it and against TensorFlow's read, cast and save."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.measuring import folder_bytes, in_fresh_process, judge, memory_megabytes


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a SavedModel to use in place of a made-up one")
    parser.add_argument("--gib", type=float, default=2, help="the made-up model's size")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--port_only", action="store_true", help="skip what holds the model whole")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as name:
        source, target = options.model or Path(name, "source"), Path(name, "target")
        if not options.model:
            in_fresh_process(make_model, source, options.gib)
        print(f"source: {folder_bytes(source) / 2**30:.2f} GiB")
        works = {"cp": (_copy,), "float16": (_port, "float16"), "int8": (_port, "int8")}
        works |= {} if options.port_only else {"TensorFlow": (_read_cast_save,)}
        runs: dict[str, list[tuple[float, float]]] = {work: [] for work in works}
        for _ in range(options.repeats):
            for work, (function, *arguments) in works.items():
                runs[work].append(in_fresh_process(_timed, function, source, target, *arguments))
                shutil.rmtree(target)
        seconds = {work: statistics.median(s for s, _ in found) for work, found in runs.items()}
        memory = {work: max(megabytes for _, megabytes in found) for work, found in runs.items()}
        for work in works:
            ratio = seconds[work] / seconds["cp"]
            print(f"{work:10} {seconds[work]:6.2f} s {ratio:5.2f}x {memory[work]:6.0f} MB")
        judge("float16 port over cp + sync", seconds["float16"] / seconds["cp"], at_most=1)
        judge("MB above the import", max(memory["float16"], memory["int8"]), at_most=256)
        if not options.port_only:
            _show_serving_memory(source, target)
    return 0


def _show_serving_memory(source: Path, target: Path) -> None:
    wide = in_fresh_process(_serving_memory, source)
    print(f"serving memory at float32: {wide:.0f} MB")
    for precision in ("float16", "int8"):
        in_fresh_process(_port, source, target, precision)
        narrow = in_fresh_process(_serving_memory, target)
        print(f"serving memory at {precision}: {narrow:.0f} MB, {narrow / wide:.2f}x")
        shutil.rmtree(target)


def _timed(function: Callable[..., None], *arguments: object) -> tuple[float, float]:
    """The seconds until all is on disk, and the peak memory above the imports."""
    import export_pipeline.transforms.precision.port  # noqa: F401

    os.sync()
    imported, started = memory_megabytes(), time.perf_counter()
    function(*arguments)
    os.sync()
    return time.perf_counter() - started, memory_megabytes("VmHWM") - imported


def _copy(source: Path, target: Path) -> None:
    subprocess.run(["cp", "-r", "--reflink=never", source, target], check=True)


def _port(source: Path, target: Path, precision: str) -> None:
    from export_pipeline.transforms.precision.port import port_model

    port_model(source, target, precision)


def _read_cast_save(source: Path, target: Path) -> None:
    """The checkpoint alone: no model could load it, so this flatters the alternative."""
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(source / "variables/variables"))
    keys = [key for key, dtype in reader.get_variable_to_dtype_map().items() if dtype == tf.float32]
    halves = [tf.cast(reader.get_tensor(key), tf.float16) for key in keys]
    tf.raw_ops.SaveV2(
        prefix=str(target / "c"),
        tensor_names=keys,
        shape_and_slices=[""] * len(keys),
        tensors=halves,
    )


def _serving_memory(folder: Path) -> float:
    """After loading in the C++ loader and answering once."""
    import ctypes

    import numpy as np

    from export_pipeline.transforms.runtime.loaders import CppModel

    imported = memory_megabytes()
    with CppModel(folder) as model:
        model.run("serving_default", {"ids": np.arange(4, dtype=np.int32)})
        ctypes.CDLL(None).malloc_trim(0)  # what loading has freed is not the model's
        return memory_megabytes() - imported


def make_model(folder: Path, gib: float) -> None:
    """A recommender's shape: half of it one gathered table, half of it 64 MiB matrices."""
    import tensorflow as tf

    net = tf.Module()
    net.items = tf.Variable(tf.random.uniform([int(gib * 2**19), 256], -1, 1, seed=0))
    net.kernels = [
        tf.Variable(tf.random.uniform([4096, 4096], -0.03, 0.03, seed=n))
        for n in range(int(gib * 8))
    ]

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def score(ids: tf.Tensor) -> tf.Tensor:
        hidden = tf.repeat(tf.gather(net.items, ids), 16, axis=1)
        for kernel in net.kernels:
            hidden = tf.tanh(hidden @ kernel)
        return hidden

    tf.saved_model.save(net, str(folder), score)


if __name__ == "__main__":
    sys.exit(main())
