"""For `auto`: the ways in which each tensor can be stored, and a guess at the harm of each."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from export_pipeline.transforms.checkpoint.encoding import ChunkReader, Encoding, stored_bytes
from export_pipeline.transforms.precision import survey
from export_pipeline.transforms.precision.plan import Plan
from export_pipeline.transforms.precision.planner import PrecisionPlanner
from export_pipeline.transforms.precision.upgrades import Option, Upgrade, best_of
from export_pipeline.transforms.precisions import SEARCHED_STORAGE


class Ranking:
    """`second_moments` maps a weight's key to that of its optimizer slot in the source."""

    def __init__(self, planner: PrecisionPlanner, second_moments: Mapping[str, str]) -> None:
        self._planner, self._draft, self._slots = planner, planner.draft, second_moments
        # Weighted and unweighted errors cannot be compared, so it is all tensors or none.
        self._is_weighted = all(map(self._was_trained, planner.candidates))
        self.measure = "error weighted by second moments" if self._is_weighted else "relative error"
        sizes = {key: self._draft.weights[key].tensor.stored_bytes for key in planner.candidates}
        self.options = dict(sorted(survey.for_each("ranking", sizes, self._options_of).items()))

    def plan(self, taken: Sequence[Upgrade]) -> Plan:
        """Each tensor gets its smallest option, or the upgrade that was taken for it."""
        upgraded, choices = best_of(taken), {}
        for key, options in self.options.items():
            chosen = upgraded.get(key, options[0])
            if key in upgraded:
                below = options[options.index(chosen) - 1]
                why = (
                    f"widening it from {below.storage} ({self.measure} {below.error:.2g}) was "
                    "among the cheapest ways to pass the gate"
                )
            elif len(options) == 1:
                why = str(self._planner.encoding(key, SEARCHED_STORAGE[0]))
            else:
                why = f"the smallest type, and the gate passes ({self.measure} {chosen.error:.2g})"
            choices[key] = chosen.storage, why
        return self._planner.plan("auto", choices)

    def _was_trained(self, key: str) -> bool:
        checkpoint = self._draft.model.checkpoint
        if not checkpoint or key not in self._slots:
            return False
        fits = checkpoint.tensors[self._slots[key]].shape == checkpoint.tensors[key].shape
        return fits and 0 < survey.peak(checkpoint.chunks(self._slots[key])) < math.inf

    def _options_of(self, key: str) -> list[Option]:
        """From the smallest. One that is no smaller than the next is left out."""
        options = [Option("float32", 4 * self._draft.weights[key].tensor.size, 0.0)]
        for storage in SEARCHED_STORAGE:
            encoding = self._planner.encoding(key, storage)
            if not isinstance(encoding, str) and stored_bytes(encoding) < options[0].bytes:
                options.insert(
                    0, Option(storage, stored_bytes(encoding), self._error(key, encoding))
                )
        return options

    def _error(self, key: str, encoding: Encoding) -> float:
        exact = self._draft.chunks(key)
        rounded = ChunkReader(survey.rounded(encoding, self._draft.chunks(key)))
        if self._is_weighted and (checkpoint := self._draft.model.checkpoint):
            return _weighted_error(exact, rounded, ChunkReader(checkpoint.chunks(self._slots[key])))
        return _relative_error(exact, rounded)


def _weighted_error(
    exact: Iterable[np.ndarray], rounded: ChunkReader, moments: ChunkReader
) -> float:
    """A second moment is a mean squared gradient, so this estimates how far the loss moves."""
    total = 0.0
    for chunk in exact:
        noise = np.square(rounded.take(chunk.size) - chunk.astype(np.float32), dtype=np.float64)
        total += float(noise @ np.abs(moments.take(chunk.size).astype(np.float64)))
    return math.sqrt(total)


def _relative_error(exact: Iterable[np.ndarray], rounded: ChunkReader) -> float:
    """The RMS rounding error over the median magnitude.

    Outliers are what ruins int8. Measured against the RMS value, they would hide their own harm.
    """
    noise, count, medians = 0.0, 0, []
    for chunk in exact:
        values = chunk.astype(np.float32, copy=False)
        noise += float(np.square(rounded.take(values.size) - values, dtype=np.float64).sum())
        count += values.size
        if (sizes := np.abs(values[values != 0])).size:
            medians.append(np.median(sizes[:: 1 + sizes.size // 4096]))
    return math.sqrt(noise / count) / float(np.median(medians)) if medians else 0.0
