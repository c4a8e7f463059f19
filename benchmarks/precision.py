"""DistilBERT at each precision, against float32 and against Grappler's bfloat16 rewrite."""

import argparse
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import tensorflow as tf

from benchmarks import sentiment
from benchmarks.measuring import folder_bytes, has_bfloat16, in_turns, judge
from export_pipeline.transforms.runtime.loaders import CppModel

STORED = ("float16", "bfloat16", "int8", "auto")
MIXED = ("mixed_bfloat16", "mixed_float16")
GRAPPLER = "Grappler bfloat16"
CONTROL = "float32 again"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    sentiment.add_options(parser)
    parser.add_argument("--precisions", nargs="+", default=[*STORED, *MIXED])
    parser.add_argument("--mixed_rows", type=int, default=32, help="without bfloat16 hardware")
    parser.add_argument("--folder", type=Path, help="keeps the exports there, for the next run")
    options = parser.parse_args(argv)
    rows = sentiment.Sentences.read(options.sst2)
    with tempfile.TemporaryDirectory() as name:
        models = _export_all(
            options.builder, options.precisions, rows, options.folder or Path(name)
        )
        exact, quality = rows.logits(models["float32"]), {}
        for precision, folder in models.items():
            count = options.mixed_rows if precision in MIXED and not has_bfloat16() else len(exact)
            some = sentiment.Sentences(rows.batch(count), rows.labels[:count])
            logits = exact if precision == "float32" else some.logits(folder)
            quality[precision] = (len(logits), *some.quality(logits, exact[:count]))
        sizes = {p: folder_bytes(f) / folder_bytes(models["float32"]) for p, f in models.items()}
        load, single, batched = _time_all(models | {CONTROL: models["float32"]}, rows)
    times = {p: f"{load[p]:5.2f}x {single[p]:6.2f}x {batched[p]:7.2f}x" for p in load}
    print(f"{'':18}  bytes  rows right  same   error   load batch 1 batch 32")
    for p in models:
        count, right, same, error = quality[p]
        print(f"{p:18} {sizes[p]:6.4f} {count:5} {right:5} {same:5} {error:7.4f} {times[p]}")
    print(f"{CONTROL + ', to show the noise':51} {times[CONTROL]}")
    _judge_all(sizes, load, single, batched)
    if "int8" in quality:
        judge("int8 predictions that differ", quality["int8"][0] - quality["int8"][2], at_most=1)
    return 0


def _export_all(
    builder: str, precisions: Sequence[str], rows: sentiment.Sentences, folder: Path
) -> dict[str, Path]:
    source = Path(sentiment.export(builder, folder / "float32", verify="none")["path"])
    models = {"float32": source}
    for precision in precisions:
        keys = {"precision": precision, "verify": "none", "warmup": False}
        if precision == "auto":
            keys |= {
                "samples": rows.save(folder / "rows.npz"),
                "max_error": 0.02,
                "verify": "outputs",
            }
        result = sentiment.export(source, folder / precision, **keys)
        models[precision] = Path(result["path"])
        if search := result.get("plan", {}).get("search"):
            print(f"auto with max_error 0.02: {len(search['trials'])} trials")
    return models


def _time_all(models: Mapping[str, Path], rows: sentiment.Sentences) -> list[dict[str, float]]:
    """Load time, and latency at batch 1 and 32, each as a multiple of float32's."""
    load = in_turns({p: partial(_load, folder, rows) for p, folder in models.items()}, 11)
    loaded = {precision: CppModel(folder) for precision, folder in models.items()}
    if has_bfloat16():
        config = tf.compat.v1.ConfigProto()
        rewrites = config.graph_options.rewrite_options
        rewrites.auto_mixed_precision_onednn_bfloat16 = rewrites.ON
        loaded[GRAPPLER] = CppModel(models["float32"], config)
    latencies = [
        in_turns(
            {p: partial(m.run, "serving_default", rows.batch(size)) for p, m in loaded.items()},
            rounds,
        )
        for size, rounds in ((1, 51), (32, 21))
    ]
    return [load, *latencies]


def _load(folder: Path, rows: sentiment.Sentences) -> None:
    """Up to the first answer, which a server's warm-up waits for too."""
    with CppModel(folder) as model:
        model.run("serving_default", {name: row[:, :4] for name, row in rows.batch(1).items()})


def _judge_all(
    sizes: Mapping[str, float],
    load: Mapping[str, float],
    single: Mapping[str, float],
    batched: Mapping[str, float],
) -> None:
    for precision, goal in {"float16": 0.505, "int8": 0.27, "auto": 0.38}.items():
        if precision in sizes:
            judge(f"{precision} bytes", sizes[precision], at_most=goal)
    for precision in (p for p in STORED if p in sizes):
        judge(f"{precision} latency at batch 1", single[precision], at_most=1.05)
        judge(f"{precision} latency at batch 32", batched[precision], at_most=1.05)
        judge(f"{precision} load time", load[precision], at_most=1.05)
    if not has_bfloat16():
        print("  mixed_bfloat16's goals: NOT MEASURED, for want of AVX512_BF16 or AMX")
    elif mixed := batched.get("mixed_bfloat16"):
        judge("mixed_bfloat16's speed over float32's", 1 / mixed, at_least=1.5)
        judge("mixed_bfloat16's speed over Grappler's", batched[GRAPPLER] / mixed, at_least=1)


if __name__ == "__main__":
    sys.exit(main())
