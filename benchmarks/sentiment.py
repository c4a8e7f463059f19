"""DistilBERT SST-2 and its sentences, for the benchmarks that use them."""

import argparse
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import EXECUTABLE
from export_pipeline.transforms.runtime.loaders import CppModel

_CONFIGS = Path(__file__).parents[1] / "configs"
Columns = dict[str, np.ndarray]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sst2", type=Path, help="an .npz of input_ids, attention_mask and label")
    parser.add_argument("--builder", default=f"{_CONFIGS}/models/sentiment.py:build")


@dataclass
class Sentences:
    inputs: Columns
    labels: np.ndarray

    @classmethod
    def read(cls, file: Path | None) -> "Sentences":
        if file:
            columns = dict(np.load(file))
        else:
            print("No --sst2: the example's few sentences stand in, so accuracy says little.")
            lines = (_CONFIGS / "data/sentiment.jsonl").read_text().splitlines()
            rows = [json.loads(line) for line in lines] * 4
            columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        labels = columns.pop("label")
        return cls({name: column.astype(np.int32) for name, column in columns.items()}, labels)

    def batch(self, size: int, start: int = 0) -> Columns:
        return {name: column[start : start + size] for name, column in self.inputs.items()}

    def save(self, file: Path, rows: int | None = None) -> Path:
        np.savez(file, **self.batch(rows or len(self.labels)))
        return file

    def logits(self, folder: Path) -> np.ndarray:
        with CppModel(folder) as model:
            batches = (self.batch(32, start) for start in range(0, len(self.labels), 32))
            return np.concatenate([model.run("serving_default", b)["logits"] for b in batches])

    def quality(self, logits: np.ndarray, exact: np.ndarray) -> tuple[int, int, float]:
        """How many are right, how many are as in `exact`, and the gate's measure of error."""
        top = logits.argmax(1)
        error = float(np.abs(logits - exact).max() / np.abs(exact).max())
        return int((top == self.labels).sum()), int((top == exact.argmax(1)).sum()), error


def export(source: str | Path, model_dir: Path, **keys: object) -> dict[str, Any]:
    """Runs the real command, and returns its result."""
    flags = [f"--{key}={value}" for key, value in keys.items()]
    command = [EXECUTABLE, "export", str(source), str(model_dir), "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)["exports"][0]
