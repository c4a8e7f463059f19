"""The analysis and `predict` on ten times the rows: time, and peak memory."""

import argparse
import random
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measuring import judge, run_command

TIME_GOAL, MEMORY_GOAL = 10.0, 1.2

# The buckets of a z-score make tf.Transform go over the data twice.
_FUNCTION = """
import tensorflow_transform as tft

def preprocessing_fn(inputs):
    score = tft.scale_to_z_score(inputs["amount"])
    return {
        "score": score,
        "bucket": tft.bucketize(score, 10),
        "shop": tft.compute_and_apply_vocabulary(inputs["shop"]),
        "items": tft.scale_to_0_1(inputs["items"]),
    }
"""
_CONFIG = """
output: serving
exports:
  - {name: sales, preprocess: {fn: "sales.py:preprocessing_fn", data: sales.csv}}
"""
_COMMANDS = {
    "analyse and export": ["run", "config.yaml"],
    "predict": ["predict", "serving/sales", "sales.csv", "answers.jsonl"],
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000, help="of the smaller run")
    rows = parser.parse_args(argv).rows
    small, large = _measure(rows), _measure(10 * rows)
    print(f"{rows:,} rows against {10 * rows:,}; whole commands; memory of the largest process")
    for name in _COMMANDS:
        (seconds, peak), (more_seconds, higher_peak) = small[name], large[name]
        print(name)
        times = f"{seconds:.1f} s, {more_seconds:.1f} s"
        judge(f"time ({times})", more_seconds / seconds, at_most=TIME_GOAL)
        sizes = f"{peak / 1e6:.0f} MB, {higher_peak / 1e6:.0f} MB"
        judge(f"memory ({sizes})", higher_peak / peak, at_most=MEMORY_GOAL)
    return 0


def _measure(rows: int) -> dict[str, tuple[float, int]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sales.py").write_text(_FUNCTION)
        Path(folder, "config.yaml").write_text(_CONFIG)
        _write_sales(Path(folder, "sales.csv"), rows)
        return {name: run_command(arguments, folder) for name, arguments in _COMMANDS.items()}


def _write_sales(path: Path, rows: int) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        file.write("amount,shop,items\n")
        for _ in range(rows):
            amount = "NA" if draw.random() < 0.01 else f"{draw.lognormvariate(3, 1):.2f}"
            file.write(f"{amount},shop-{draw.randrange(1000)},{draw.randint(1, 20)}\n")


if __name__ == "__main__":
    sys.exit(main())
