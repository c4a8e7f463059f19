"""Figures as people read them, in the page and in the terminal. A missing one is a dash."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich import filesize

from export_pipeline.transforms.shapes import shape_text

Json = Mapping[str, Any]

MISSING = "–"
LOADERS = {"cpp": "C++", "python": "Python"}


def number(value: float | None) -> str:
    """Three significant digits, such as `0.0123`, `65,504` or `1.2e-7`."""
    if value is None or math.isnan(value):
        return MISSING
    if 999.5 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    mantissa, _, exponent = f"{value:.3g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def formatted(value: Any, form: str, missing: str = "-") -> str:
    """A figure of a manifest, which holds infinity and NaN as text."""
    is_figure = isinstance(value, int | float) or value in ("inf", "-inf", "nan")
    return format(float(value), form) if is_figure else missing


def percent(share: float | None, digits: int = 1) -> str:
    """A share that is not quite 0 or 1 never looks as if it were."""
    if share is None:
        return MISSING
    step = 10.0**-digits
    if 0 < share * 100 < step:
        return f"<{step:g}%"
    if 100 - step < share * 100 < 100:
        return f">{100 - step:g}%"
    return f"{share:.0%}" if share in (0, 1) else f"{share:.{digits}%}"


def size(count: int | None) -> str:
    """A number of bytes, such as `134.6 MB`."""
    return MISSING if count is None else filesize.decimal(count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def notes(metadata: Json, longest: int = 1000) -> list[str]:
    """The user's `metadata`, as one `name: value` line each."""
    lines = []
    for name, value in metadata.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        line = " ".join(f"{name}: {text}".split())
        lines.append(line if len(line) <= longest else f"{line[: longest - 1]}…")
    return lines


def images(chosen: Json) -> str:
    """What `serving_images` does to a file."""
    height, width = chosen["size"]
    text = f"{chosen['resize']} to {height} x {width}; scale {chosen['scale']}, {chosen['why']}"
    return f"{text}; {chosen['classes']:,} class names" if "classes" in chosen else text


def milliseconds(median: float, spread: Sequence[float]) -> str:
    """A time with its 10th and 90th percentiles, such as `1.2 ms (1.1 to 1.4)`."""
    return f"{number(median)} ms ({' to '.join(map(number, spread))})"


def latency_note(timed: Json) -> str:
    """The spread of the gate's `latency`, and any change from the source that is not noise."""
    spread = f"{' to '.join(map(number, timed['result_range']))} at batch {timed['rows']}"
    if timed["change"] == "none":
        return f"{spread}; no clear change from the source"
    before = milliseconds(timed["source_ms"], timed["source_range"])
    return f"{spread}; {timed['result_ms'] / timed['source_ms']:.2f}× the source's {before}"


def exchange_note(tried: Json) -> str:
    """What to know about a signature's answer, from the hand-over."""
    timed = tried.get("latency")
    time = f"Latency {milliseconds(timed['ms'], timed['range'])} on this host." if timed else ""
    return f"{time} {'The answer changes from one request to the next.' * tried['varies']}".strip()


def tensor_change(weight: Json) -> str:
    """In a few words, what happened to one entry of a diff's `weights`."""
    old, new = weight["a"], weight["b"]
    if not (old and new):
        sizes = (old or new)["shape"]
        return f"{weight['change']} {shape_text(sizes)}" if sizes else weight["change"]
    if old["shape"] != new["shape"]:
        return f"{shape_text(old['shape'])} → {shape_text(new['shape'])}"
    kind = next((kind for kind in ("dtype", "stored_dtype") if old[kind] != new[kind]), None)
    return f"{old[kind]} → {new[kind]}" if kind else "values"
