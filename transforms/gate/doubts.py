"""Reasons why answers that agree may still prove too little."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from export_pipeline.transforms.gate.compare import Outcome, Reference, Verdict
from export_pipeline.transforms.gate.measures import Array, count, widened
from export_pipeline.transforms.gate.output import Output
from export_pipeline.transforms.runtime.call import Call

_ENOUGH_ROWS = 32
_FEWEST_CHANGED_ROWS = 3
_ROOM, _MOST_ERROR = 10, 0.25
"""Real inputs may be nothing like the shifted ones, so only a gross error counts."""
_LEAST_RESPONSE = 0.25
"""A model that shifted inputs have saturated gives one answer, which may be a near tie."""


def too_little_compared(
    reference: Reference, verdict: Verdict, rounded: Collection[str]
) -> Iterator[str]:
    """`rounded` are the signatures that the port has changed."""
    unsure = reference.made_up.intersection(rounded)
    doubted = {key: one for key, one in reference.outputs.items() if "max_error" not in one.loose}
    for (signature, name), output in doubted.items():
        profile = output.profile
        is_scarce = profile.usable_rows < min(profile.rows / 2, _ENOUGH_ROWS)
        is_empty = not profile.rows and signature in unsure
        if is_empty or (is_scarce and signature in unsure | reference.sampled):
            yield (
                f"{output.name} has a finite value in only {profile.usable_rows} of the source's "
                f"{profile.rows} rows, too few to judge by. Give `samples` that it can answer; "
                f"max_error: {{{name}: 1}} would pass without."
            )
    moved = {figure.signature for figure in verdict.figures if figure.error}
    for signature in sorted({name for name, _ in doubted} & unsure - moved):
        outputs = [output for key, output in reference.outputs.items() if key[0] == signature]
        if not any(output.profile.varies for output in outputs):
            yield _needs_samples(f"{signature} gives one and the same answer to all of them")


def shifted_doubts(
    reference: Reference,
    calls: Sequence[Call],
    source: Sequence[Outcome],
    result: Sequence[Outcome],
) -> Iterator[str]:
    """Judges made-up inputs at other sizes and offsets, where the rounding may no longer cancel."""
    shifts = list(dict.fromkeys(call.shift for call in calls))
    for (signature, name), output in reference.outputs.items():
        is_measurable = output.kind != "ranking" and output.profile.dtype.kind != "c"
        if signature not in reference.made_up or output.loose or not is_measurable:
            continue
        asked = zip(reference.calls, reference.answers, reference.answers, strict=True)
        plain = _rows([one for one in asked if one[0].signature == signature], name)[0]
        limit = min(_ROOM * output.limits.default_error, _MOST_ERROR)
        for shift in shifts:
            asked = zip(calls, source, result, strict=True)
            chosen = [
                one for one in asked if (one[0].signature, one[0].shift) == (signature, shift)
            ]
            with np.errstate(all="ignore"):
                error = _typical_error(output, plain, *_rows(chosen, name))
            if error > limit:
                yield _needs_samples(f"on those {shift}, {output.name} is off by {error:.0%}")
                break


def _needs_samples(why: str) -> str:
    return (
        f"Generated inputs cannot vouch for this rounding: {why}. Set `samples` to a file of real "
        "rows."
    )


def _rows(asked: list[tuple[Call, Outcome, Outcome]], name: str) -> tuple[Array, Array]:
    """Both models' values as [rows, values], from the answers that line up."""
    pairs = [
        [a[name].reshape(call.rows if a[name].shape[:1] == (call.rows,) else 1, -1) for a in (x, y)]
        for call, x, y in asked
        if not isinstance(x, Exception) and not isinstance(y, Exception)
        if x[name].size and x[name].shape == y[name].shape
    ]
    pairs = [pair for pair in pairs if pair[0].shape[1] == pairs[0][0].shape[1]]
    source, result = (np.concatenate([p[n] for p in pairs] or [np.empty((0, 1))]) for n in (0, 1))
    return source, result


def _typical_error(output: Output, plain: Array, source: Array, result: Array) -> float:
    """The middle row's error over its size, or the share of changed values. 0 if it cannot tell."""
    if min(len(plain), len(source)) < 2:
        return 0.0
    if not output.has_error:
        changed = (source != result) & (source == source)
        responds = (source != source[0]).mean() >= _LEAST_RESPONSE * (plain != plain[0]).mean() > 0
        is_telling = responds and count(changed.any(axis=1)) >= _FEWEST_CHANGED_ROWS
        return float(changed.mean()) if is_telling else 0.0

    def size(values: Array) -> float:
        return float(np.median(np.sqrt(np.square(values, dtype=float).mean(axis=1))))

    def spread(values: Array) -> float:
        return size(values - np.median(values, axis=0))

    plain, source = (output.profile.ordinary(widened(values)) for values in (plain, source))
    gaps = np.where(np.isnan(source), 0, np.nan_to_num(widened(result) - source, nan=np.inf))
    plain, source = np.nan_to_num(plain), np.nan_to_num(source)
    if spread(source) <= _LEAST_RESPONSE * spread(plain):
        return 0.0
    return size(gaps) / max(size(source), size(plain))
