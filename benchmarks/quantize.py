"""DistilBERT to int8 as a whole command, against TensorFlow's weight-only quantizer."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import sentiment
from benchmarks.measuring import folder_bytes, judge, seconds_of

_THEIRS = """
import sys
import tensorflow as tf

q = tf.quantization.experimental
weight_only = q.QuantizationMethod.METHOD_STATIC_RANGE_WEIGHT_ONLY_INT8
method = q.QuantizationMethod(preset_method=weight_only)
options = q.QuantizationOptions(quantization_method=method, signature_keys=["serving_default"])
q.quantize_saved_model(sys.argv[1], sys.argv[2], options)
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    sentiment.add_options(parser)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(argv)
    rows = sentiment.Sentences.read(options.sst2)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = Path(sentiment.export(options.builder, folder / "source", verify="none")["path"])
        samples = rows.save(folder / "rows.npz", 32)
        rounds = [_time_each(source, samples, folder / str(n)) for n in range(options.repeats)]
        theirs, gated, bare = map(statistics.median, zip(*rounds, strict=True))
        print(f"quantize_saved_model {theirs:.1f} s; ours {gated:.1f} s, {bare:.1f} s with no gate")
        exact, errors = rows.logits(source), []
        for who, model in (
            ("quantize_saved_model", folder / "0/theirs"),
            ("ours", folder / "0/bare/1"),
        ):
            right, same, error = rows.quality(rows.logits(model), exact)
            share = folder_bytes(model) / folder_bytes(source)
            print(f"{who}: {share:.3f} of the bytes, {right} right, {same} same, error {error:.3g}")
            errors.append(error)
    judge("our speed over theirs, gate on 32 rows", theirs / gated, at_least=1)
    judge("our speed over theirs, no gate", theirs / bare, at_least=3)
    judge("their error over ours", errors[0] / errors[1], at_least=1)
    return 0


def _time_each(source: Path, samples: Path, folder: Path) -> list[float]:
    """Their command, ours with the gate, and ours without."""
    folder.mkdir()
    theirs = [sys.executable, "-c", _THEIRS, source, folder / "theirs"]
    works = (
        lambda: subprocess.run(theirs, capture_output=True, check=True),
        lambda: sentiment.export(source, folder / "gated", precision="int8", samples=samples),
        lambda: sentiment.export(source, folder / "bare", precision="int8", verify="none"),
    )
    return [seconds_of(work) for work in works]


if __name__ == "__main__":
    sys.exit(main())
