"""Commands that need no model, against the time that importing TensorFlow takes."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.measuring import EXECUTABLE, judge, seconds_of

GOAL = 0.15
_DEMO = Path(__file__).parents[1] / "configs/models/reviews.py"
_BAD_CONFIG = "output: out\nexports:\n  - {name: m, source: m.py:build, precison: int8}\n"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args(argv).repeats
    commands = {
        "import tensorflow": ([sys.executable, "-c", "import tensorflow"], 0),
        "--help": ([EXECUTABLE, "--help"], 0),
        "a config error": ([EXECUTABLE, "run", "bad.yaml"], 2),
        "versions": ([EXECUTABLE, "versions", "model"], 0),
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bad.yaml").write_text(_BAD_CONFIG)
        _run([EXECUTABLE, "export", f"{_DEMO}:build", "model"], 0, folder)
        works = [partial(_run, *each, folder) for each in commands.values()]
        # In turns, so that a busy spell on the machine falls on all alike.
        rounds = [[seconds_of(work) for work in works] for _ in range(repeats)]
    baseline, *others = map(statistics.median, zip(*rounds, strict=True))
    print(f"{'import tensorflow':18} {baseline:6.2f} s   (medians of {repeats})")
    for name, seconds in zip(list(commands)[1:], others, strict=True):
        judge(f"{name}, {seconds:.2f} s, over the import", seconds / baseline, at_most=GOAL)
    return 0


def _run(command: list[str], exit_code: int, folder: str) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode != exit_code:
        raise RuntimeError(f"{command} exited with {done.returncode}:\n{done.stderr}")


if __name__ == "__main__":
    sys.exit(main())
