"""Finds a vocabulary with more ids than the model has rows, which few requests would show."""

import collections
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.samples.generated.usage import InputUsages
from export_pipeline.transforms.savedmodel.endpoints import endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.tft_bundle.bundle import Chain
from export_pipeline.transforms.tft_bundle.transform import Features

_UNKNOWN_WORDS = [b"unknown%d" % number for number in range(16)]
_REJECTIONS = (tf.errors.OpError, ValueError)


def refuse_extra_ids(chain: Chain, assets: Path, model: SavedModel, signature: str) -> None:
    """Sends the last token of each vocabulary in `assets`, and unknown ones, through `chain`."""
    looked_up = [name for name in chain.outputs if chain.transform.looks_up(name)]
    if not looked_up:
        return
    usages, inputs = InputUsages(model), endpoints(model.signatures[signature].inputs)
    with tf.device("/CPU:0"):  # A GPU takes a missing row for zeros.
        rows = list(_transformed(chain, [*_last_tokens(assets), *_UNKNOWN_WORDS]))
        for name in looked_up if rows else ():
            row = max(rows, key=lambda row: _highest(row[name]))
            highest = _highest(row[name])
            fed = [
                inputs[n] for n, link in chain.links.items() if link.output == name and n in inputs
            ]
            # One-hot gives zeros for such an id, and does not fail.
            is_lost = any(
                "OneHot" in usage.ops and usage.sizes and max(usage.sizes) <= highest
                for usage in map(usages.of_input, fed)
                if not usage.ops & {"Sub", "Add", "AddV2", "FloorMod", "FloorDiv", "Minimum"}
            )
            lowest = row | {other: _clipped(row[other], 0) for other in looked_up}
            if is_lost or (
                _answers(chain, lowest)
                and not _answers(chain, lowest | {name: _clipped(row[name], highest)})
            ):
                raise Refused(
                    f"The transform's vocabulary gives {name!r} ids up to {highest}, and the model "
                    "has no row for that. Point `preprocess.from` at the analysis that the model "
                    "was trained with, or train it again."
                )


def _last_tokens(assets: Path) -> Iterator[bytes]:
    for file in sorted(filter(Path.is_file, assets.glob("*"))):
        with file.open("rb") as stream:
            lines: Any = stream
            if file.name.endswith(".tfrecord.gz"):
                lines = tf.data.TFRecordDataset(str(file), "GZIP").as_numpy_iterator()
            for line in collections.deque(lines, maxlen=1):
                yield line.rstrip(b"\n")
                yield line.rstrip(b"\n").partition(b" ")[2]  # It may start with a count.


def _transformed(chain: Chain, tokens: list[bytes]) -> Iterator[dict[str, Any]]:
    """For each token, the transform's outputs when every feature that can hold it does."""
    transform = chain.transform.pruned(chain.outputs)
    for token in dict.fromkeys(filter(None, tokens)):
        values = {tf.string: token, tf.int64: int(token) if token.isdigit() else 0}
        with contextlib.suppress(*_REJECTIONS, OverflowError):
            raw: Features = {
                name: feature.filler(chain.batch or 1, values.get(feature.dtype, 0))
                for name, feature in chain.features.items()
            }
            yield dict(transform(raw))


def _highest(ids: Any) -> int:
    return int(tf.reduce_max(getattr(ids, "values", ids)))


def _clipped(ids: Any, highest: int) -> Any:
    if hasattr(ids, "with_values"):
        return ids.with_values(_clipped(ids.values, highest))
    return tf.clip_by_value(ids, 0, max(highest, 0))


def _answers(chain: Chain, transformed: Features) -> bool:
    with contextlib.suppress(*_REJECTIONS):
        chain.finish(transformed)
        return True
    return False
