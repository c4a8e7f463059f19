"""`mixed_int8` at the default limits, beside ONNX Runtime's int8. Needs the `bench` group.

Where the processor has bfloat16, `mixed_bfloat16` takes part too.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from benchmarks import sentiment
from benchmarks.measuring import cpu_flags, folder_bytes, has_bfloat16, in_turns, judge
from benchmarks.sentiment import Columns
from export_pipeline.transforms.runtime.loaders import CppModel

OURS, THEIRS, HALF = "mixed_int8", "ONNX Runtime int8", "mixed_bfloat16"
HAS_VNNI = bool({"avx512_vnni", "avx_vnni"} & set(cpu_flags()))
Engine = Callable[[Columns], np.ndarray]


@dataclass
class Subject:
    name: str
    source: str
    rows: Columns
    timed: Columns
    """The large batch."""
    floors: tuple[float, float]
    given: slice
    """The rows that the export is given."""
    scored: slice
    is_static: bool
    """Whether ONNX Runtime advises fixed scales for this kind of model."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    sentiment.add_options(parser)
    parser.add_argument("--resnet50", help="ResNet-50, from `image` (0 to 255) to `logits`")
    parser.add_argument("--photos", type=Path, help="an .npz of image and label")
    parser.add_argument("--measure", nargs="*", choices=["answers", "speed"])
    parser.add_argument("--folder", type=Path, help="keeps the exports there, for the next run")
    options = parser.parse_args(argv)
    if not (subjects := list(_subjects(options))):
        print("NOT MEASURED: give --sst2, or --resnet50 with --photos")
        return 0
    measures = ["answers", "speed"] if options.measure is None else options.measure
    with tempfile.TemporaryDirectory() as name:
        for subject in subjects:
            print(f"{subject.name}, {'with' if HAS_VNNI else 'without'} VNNI", flush=True)
            models = _export_all(subject, (options.folder or Path(name)) / subject.name)
            if "answers" in measures:
                _score(subject, models)
            if "speed" in measures:
                _time(subject, models)
    print(f"  the floors {'without' if HAS_VNNI else 'with'} VNNI: NOT MEASURED on this processor")
    return 0


def _subjects(options: argparse.Namespace) -> Iterator[Subject]:
    if options.sst2:
        rows = dict(np.load(options.sst2))
        timed = {name: column[:32, :32] for name, column in _inputs(rows).items()}
        floors, split = (1.5, 2.2) if HAS_VNNI else (0.9, 1.4), (slice(0, None, 4), slice(None))
        yield Subject("DistilBERT", options.builder, rows, timed, floors, *split, is_static=False)
    if options.resnet50 and options.photos:
        rows, split = dict(np.load(options.photos)), (slice(0, None, 2), slice(1, None, 2))
        timed, floors = _inputs(rows, slice(16)), (3, 4) if HAS_VNNI else (1.8, 1.8)
        yield Subject("ResNet-50", options.resnet50, rows, timed, floors, *split, is_static=True)


def _export_all(subject: Subject, folder: Path) -> dict[str, Path]:
    """Each engine's model. What `folder` holds already is used again."""
    source, theirs, given = folder / "float32/1", folder / "int8.onnx", folder / "rows.npz"
    ours = {name: folder / name / "1" for name in ([OURS, HALF] if has_bfloat16() else [OURS])}
    if not source.exists():
        keys = {"signatures": "serving_default", "verify": "none", "warmup": False}
        sentiment.export(subject.source, source.parent, **keys)
    np.savez(given, **{name: rows[subject.given] for name, rows in subject.rows.items()})
    for precision, version in ours.items():
        if not version.exists():
            keys = {"precision": precision, "samples": given, "label": "label"}
            if search := sentiment.export(source, version.parent, **keys)["plan"].get("search"):
                print(f"  {search}", flush=True)
    if not theirs.exists():
        _convert(source, folder / "raw.onnx", wide := folder / "float32.onnx")
        _quantize(wide, theirs, _inputs(subject.rows, subject.given), subject.is_static)
    return {"float32": source, **ours, THEIRS: theirs}


def _convert(source: Path, raw: Path, target: Path) -> None:
    if not raw.exists():
        command = [sys.executable, "-m", "tf2onnx.convert", "--opset=17"]
        command += [f"--saved-model={source}", f"--output={raw}"]
        subprocess.run(command, check=True, capture_output=True)
    model = onnx.load(raw)
    graph, makers = model.graph, {node.output[0]: node for node in model.graph.node}
    for name, value in {"root_2": 2**0.5, "one": 1}.items():
        graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    # TensorFlow's GELU has erfc(-x * c), which ONNX lacks. This is the form that its runtime fuses.
    for node in [node for node in graph.node if node.op_type == "Erfc"]:
        scaling = makers[node.input[0]]
        negation = next(makers[name] for name in scaling.input if name in makers)
        negation.op_type, scaling.op_type, node.op_type = "Div", "Erf", "Add"
        negation.input.append("root_2")
        scaling.input[:] = negation.output
        node.input.append("one")
    onnx.save(model, target)
    quantization.quant_pre_process(target, target, skip_symbolic_shape=True)


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, rows: Columns) -> None:
        self._batches = _batches(rows, 4)

    def get_next(self) -> Columns | None:
        return next(self._batches, None)


def _quantize(source: Path, target: Path, rows: Columns, is_static: bool) -> None:
    """As its manual advises, with 7-bit weights where 16-bit sums could saturate."""
    options = {"per_channel": True, "reduce_range": not HAS_VNNI}
    if is_static:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            source, target, _Batches(rows), activation_type=unsigned, **options
        )
    else:
        quantization.quantize_dynamic(source, target, **options)


def _engine(model: Path) -> Engine:
    if model.is_dir():
        loaded = CppModel(model)
        return lambda inputs: loaded.run("serving_default", inputs)["logits"]
    options = onnxruntime.SessionOptions()
    # Its idle threads would otherwise spin through the next engine's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options)
    return lambda inputs: session.run(["logits"], inputs)[0]


def _score(subject: Subject, models: Mapping[str, Path]) -> None:
    rows, labels = _inputs(subject.rows, subject.scored), subject.rows["label"][subject.scored]
    tops, kept, right, sizes = {}, {}, {}, {}
    for name, model in models.items():
        top = tops[name] = np.concatenate([*map(_engine(model), _batches(rows, 16))]).argmax(1)
        kept[name], right[name] = (top == tops["float32"]).sum(), (top == labels).sum()
        sizes[name] = folder_bytes(model) if model.is_dir() else model.stat().st_size
        share = sizes[name] / sizes["float32"]
        print(f"  {name:18} {share:.3f} of the bytes, {kept[name]} kept, {right[name]} right")
    if subject.is_static:
        judge("share of predictions kept", kept[OURS] / len(labels), at_least=0.97)
        judge("points lost", 100 * (right["float32"] - right[OURS]) / len(labels), at_most=1)
    else:
        judge("predictions that differ", len(labels) - kept[OURS], at_most=6)
        judge("bytes", sizes[OURS] / sizes["float32"], at_most=0.28)


def _time(subject: Subject, models: Mapping[str, Path]) -> None:
    engines = {name: _engine(model) for name, model in models.items()}
    batches = _inputs(subject.timed, slice(1)), subject.timed
    for batch, rounds, floor in zip(batches, (201, 21), subject.floors, strict=True):
        times = in_turns({name: partial(run, batch) for name, run in engines.items()}, rounds)
        size = len(next(iter(batch.values())))
        for name in sorted(times.keys() - {"float32", OURS}):
            print(f"  batch {size}: {name} is {1 / times[name]:.2f} times as fast as float32")
        judge(f"batch {size}: {OURS}'s speed", 1 / times[OURS], at_least=floor)
    if HALF in times:
        judge(f"batch {size}: {HALF}'s speed", 1 / times[HALF], at_least=1.5)


def _inputs(rows: Columns, chosen: slice = slice(None)) -> Columns:
    return {name: column[chosen] for name, column in rows.items() if name != "label"}


def _batches(rows: Columns, size: int) -> Iterator[Columns]:
    count = len(next(iter(rows.values())))
    return (_inputs(rows, slice(start, start + size)) for start in range(0, count, size))


if __name__ == "__main__":
    sys.exit(main())
