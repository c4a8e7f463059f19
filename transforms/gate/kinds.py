"""What an output is, which decides how it is judged. The config imports this, so no NumPy."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from export_pipeline.transforms.gate.profile import Profile

Kind = Literal["logits", "probabilities", "multilabel", "values", "embedding", "ranking", "ids"]

_NAMES = {
    "logits": r"logits?|log_?(probs?|probabilities|softmax|odds)",
    "scores": r"scores?",
    "labels": r"prob\w*|scores?|labels?|tags?|sigmoid|confidences?",
    "embedding": r"emb|embed\w*|latents?|encodings?|representations?",
    "features": r"features?|vectors?|hidden|pool\w*|states?|encoder",
    "ranking": r"top_?(k|n|\d+)|rank\w*|recommend\w*|neighbou?rs?|nearest|candidates?",
    "ids": r"ids?|index|indices|keys?|class|classes|labels?|sku|items?|tokens?|codes?",
}
EXACT_OPS = {"stored", "discrete", "Placeholder"}
"""They compute nothing in floats, so whole numbers that come from them are ids."""
_FEATURE_OPS = {"Mean", "AvgPool", "MaxPool", "Relu", "Relu6", "Tanh", "stored"}
FEWEST_FEATURES = 32
_FEWEST_IDS = 16


@dataclass(frozen=True)
class Producer:
    """What the graph says about an output."""

    ops: frozenset[str] = frozenset()
    """The last ops that compute its values. `product` stands for a matmul or convolution with its
    bias, `stored` for a weight, constant or table, and `discrete` for any that gives no floats."""
    is_ranked: bool = False
    """Whether it holds the positions that a top-k gives, or what is looked up by them."""
    is_selected: bool = False
    """Whether it holds only the best values of each row."""
    is_decided_on: bool = False
    """Whether a softmax, sigmoid or argmax reads these same values."""

    @property
    def rounds(self) -> bool:
        return bool(self.ops & {"Round", "Rint", "Floor", "Ceil"})


Producers = Mapping[tuple[str, str], Producer]
"""By signature and output."""


def choose_kind(name: str, profile: "Profile", producer: Producer, is_labelled: bool) -> Kind:
    """`is_labelled` says that the output predicts the classes in the samples' label."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    named = {
        key for key, word in _NAMES.items() if re.search(rf"(?<![a-z])({word})(?![a-z])", words)
    }
    if profile.dtype.kind == "c":
        return "values"
    if not profile.is_real or _holds_ids(named, profile, producer):
        is_ranked = producer.is_ranked or ("ranking" in named and not profile.is_one_column)
        return (
            "ranking"
            if is_ranked and profile.are_distinct and not profile.is_one_per_row
            else "ids"
        )
    if kind := _of_fractions(named, profile, producer):
        return kind
    is_log_softmax = profile.are_log_chances and profile.columns > 1 and profile.usable_rows
    if "logits" in named or "LogSoftmax" in producer.ops or is_log_softmax:
        return "logits"
    if producer.is_selected:
        return "values"
    if (is_labelled or producer.is_decided_on) and "embedding" not in named:
        return "logits"
    if _is_embedding(named, profile, producer):
        return "embedding"
    return "logits" if "scores" in named and columns_compete(profile) else "values"


def columns_compete(profile: "Profile") -> bool:
    """Whether the columns lie on one scale, so that it could matter which is the largest."""
    sample = profile.sample
    if profile.columns < 2 or len(sample) < 2:
        return False
    sample = sample[(sample == sample).all(axis=1)]  # Only NaN differs from itself.
    if len(sample) < 2:
        return False
    spreads = sample.std(axis=0, dtype=float)
    is_level = sample.mean(axis=0, dtype=float).std() <= 3 * spreads.mean()
    return bool(is_level and 0 < spreads.max() <= 8 * spreads.min())


def _holds_ids(named: set[str], profile: "Profile", producer: Producer) -> bool:
    if not profile.are_whole or not profile.usable_rows or producer.ops & {"Softmax", "Sigmoid"}:
        return False
    if named & {"ids", "ranking"} or (producer.ops and producer.ops <= EXACT_OPS):
        return True
    # Up to 256 any type holds them, past 2**24 all floats are whole, and rounded amounts move by 1.
    is_amount = not 256 < profile.peak <= 2**24 or producer.rounds or "product" in producer.ops
    return not is_amount and len(set(profile.sample.flat[:4096])) >= _FEWEST_IDS


def _of_fractions(named: set[str], profile: "Profile", producer: Producer) -> Kind | None:
    if not profile.are_fractions or not profile.usable_rows or producer.ops == {"product"}:
        return None
    if profile.is_one_column and profile.rank in (1, 2):
        return "probabilities"
    if "Softmax" in producer.ops or (profile.sum_to_one and not profile.is_one_column):
        return "probabilities"
    return "multilabel" if producer.ops == {"Sigmoid"} or "labels" in named else None


def _is_embedding(named: set[str], profile: "Profile", producer: Producer) -> bool:
    if profile.columns >= 4 and (profile.have_unit_length or "embedding" in named):
        return bool(profile.peak)
    is_hinted = "features" in named or (producer.ops and producer.ops <= _FEATURE_OPS)
    if profile.columns < FEWEST_FEATURES or not is_hinted:
        return False
    if (profile.sample == 0).sum() > 0.75 * profile.sample.size:
        return False  # A vector of a few barely active units turns at any rounding.
    # A cosine would see only the largest of columns that are in different units.
    peaks = sorted(peak for peak in abs(profile.sample).max(axis=0, initial=0) if peak > 0)
    return bool(peaks) and peaks[-1] <= 100 * peaks[len(peaks) // 2]
