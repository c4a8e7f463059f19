"""`auto` with rounding errors weighted by Adam's second moments, against `auto` without."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.precision.auto import Search
from export_pipeline.transforms.precision.port import Port
from export_pipeline.transforms.precision.ranking import Ranking
from export_pipeline.transforms.samples.calls import make_calls
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.weights.inventory import second_moments


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a SavedModel that still has its optimizer")
    parser.add_argument("samples")
    parser.add_argument("max_error", type=float, nargs="+")
    options = parser.parse_args(argv)
    model, port = SavedModel(options.model), Port(options.model, "auto")
    calls, (planner, _) = make_calls(model, options.samples), port.prepare()
    rankings = [Ranking(planner, slots) for slots in ({}, second_moments(model.checkpoint))]
    for max_error in options.max_error:
        limits, sizes = Limits(max_error, default_agreement=0.99), []
        for ranking in rankings:
            with tempfile.TemporaryDirectory() as folder:
                plan, _ = Search(port, ranking, limits, Path(folder, "trial")).run(calls)
            sizes.append(sum(tensor.bytes for tensor in plan.tensors))
        print(f"max_error {max_error}: {sizes[1] / sizes[0]:.2f}x the bytes, by {ranking.measure}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
