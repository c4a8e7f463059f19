"""`mixed_int8` at the default limits, beside ONNX Runtime's int8. Needs the `bench` group."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import quantization

from benchmarks import sentiment
from benchmarks.measuring import cpu_flags, folder_bytes, in_turns, judge
from benchmarks.sentiment import Columns
from export_pipeline.transforms.runtime.loaders import CppModel

OURS, THEIRS = "mixed_int8", "ONNX Runtime int8"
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
    folds: Sequence[tuple[slice, slice]]
    """The rows that each export is given, and those on which it is scored."""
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
            folds = _export_all(subject, (options.folder or Path(name)) / subject.name)
            if "answers" in measures:
                _score(subject, folds)
            if "speed" in measures:
                _time(subject, folds[0])
    print(f"  the floors {'without' if HAS_VNNI else 'with'} VNNI: NOT MEASURED on this processor")
    return 0


def _subjects(options: argparse.Namespace) -> Iterator[Subject]:
    if options.sst2:
        rows = dict(np.load(options.sst2))
        timed = {name: column[:32, :32] for name, column in _inputs(rows).items()}
        floors, folds = (1.5, 2.2) if HAS_VNNI else (0.9, 1.4), [(slice(None), slice(None))]
        yield Subject("DistilBERT", options.builder, rows, timed, floors, folds, is_static=False)
    if options.resnet50 and options.photos:
        rows, even, odd = dict(np.load(options.photos)), slice(0, None, 2), slice(1, None, 2)
        timed, floors = _inputs(rows, slice(16)), (3, 4) if HAS_VNNI else (1.8, 1.8)
        folds = [(even, odd), (odd, even)]
        yield Subject("ResNet-50", options.resnet50, rows, timed, floors, folds, is_static=True)


def _export_all(subject: Subject, folder: Path) -> list[dict[str, Path]]:
    """For each fold, each engine's model. What `folder` holds already is used again."""
    source, converted, folds = folder / "float32/1", folder / "float32.onnx", []
    if not source.exists():
        sentiment.export(subject.source, source.parent, verify="none", warmup=False)
    if not converted.exists():
        command = [sys.executable, "-m", "tf2onnx.convert", "--opset=17"]
        command += [f"--saved-model={source}", f"--output={folder / 'raw.onnx'}"]
        subprocess.run(command, check=True, capture_output=True)
        quantization.quant_pre_process(folder / "raw.onnx", converted, skip_symbolic_shape=True)
    for number, (given, _) in enumerate(subject.folds):
        ours, theirs = folder / f"int8-{number}/1", folder / f"int8-{number}.onnx"
        if not ours.exists():
            np.savez(folder / "rows.npz", **{k: rows[given] for k, rows in subject.rows.items()})
            keys = {"precision": OURS, "samples": folder / "rows.npz", "label": "label"}
            print(
                f"  {sentiment.export(source, ours.parent, **keys)['plan']['search']}", flush=True
            )
        if not theirs.exists():
            _quantize(converted, theirs, _inputs(subject.rows, given), subject.is_static)
        folds.append({"float32": source, OURS: ours, THEIRS: theirs})
    return folds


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


def _score(subject: Subject, folds: Sequence[Mapping[str, Path]]) -> None:
    tops: dict[str, list[np.ndarray]] = {name: [] for name in folds[0]}
    for models, (_, scored) in zip(folds, subject.folds, strict=True):
        for name, engine in ((name, _engine(model)) for name, model in models.items()):
            tops[name] += [engine(b).argmax(1) for b in _batches(_inputs(subject.rows, scored), 16)]
    labels = np.concatenate([subject.rows["label"][scored] for _, scored in subject.folds])
    kept, right, sizes = {}, {}, {}
    for name, model in folds[0].items():
        top = np.concatenate(tops[name])
        kept[name], right[name] = (
            (top == np.concatenate(tops["float32"])).sum(),
            (top == labels).sum(),
        )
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
    for batch, rounds, floor in zip(batches, (41, 9), subject.floors, strict=True):
        times = in_turns({name: partial(run, batch) for name, run in engines.items()}, rounds)
        size = len(next(iter(batch.values())))
        print(f"  batch {size}: {THEIRS} is {1 / times[THEIRS]:.2f} times as fast as float32")
        judge(f"batch {size}: {OURS}'s speed", 1 / times[OURS], at_least=floor)


def _inputs(rows: Columns, chosen: slice = slice(None)) -> Columns:
    return {name: column[chosen] for name, column in rows.items() if name != "label"}


def _batches(rows: Columns, size: int) -> Iterator[Columns]:
    count = len(next(iter(rows.values())))
    return (_inputs(rows, slice(start, start + size)) for start in range(0, count, size))


if __name__ == "__main__":
    sys.exit(main())
