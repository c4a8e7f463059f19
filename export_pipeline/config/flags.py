"""The keys of an export as command-line flags."""

import argparse
from collections.abc import Iterable
from typing import Any, get_args

from export_pipeline.config import values
from export_pipeline.config.settings import Settings
from export_pipeline.config.switches import add_absl_forms
from export_pipeline.transforms.precisions import PRECISIONS

_PREFIX = "setting_"
_LISTS = ("depends_on", "keep_float32", "allow_nan", "slices")
_STRUCTURED = (
    "metadata",
    "args",
    "outputs",
    "quality",
    "signatures",
    "weights",
    "preprocess",
    "server",
)
_MAPS_TOO = ("images", "samples", "output_names", "max_error", "min_agreement")
_THIRD_STATES = {"warmup": "samples"}
_CHOICES = {
    "precision": tuple(PRECISIONS),
    "verify": get_args(values.Verify),
    "format": get_args(values.Format),
}
_METAVARS = {
    **dict.fromkeys(_STRUCTURED, "YAML"),
    **dict.fromkeys(["samples", "depends_on", "class_names"], "FILE"),
    **dict.fromkeys(["max_error", "min_agreement", "max_accuracy_drop"], "LIMIT"),
    **dict.fromkeys(["version_number", "keep_versions"], "N"),
    **dict.fromkeys(["keep_float32", "allow_nan"], "PATTERN"),
    **dict.fromkeys(["label", "slices"], "COLUMN"),
    "output_names": "NAMES",
    "encoding": "NAME",
    "timeout": "SECONDS",
}


def add_setting_flags(parser: argparse.ArgumentParser, keys: Iterable[str] | None = None) -> None:
    """Adds `--KEY=VALUE` for these keys, or for all but `name` and `source`."""
    fields = Settings.model_fields
    group = parser.add_argument_group("settings, as in a config")
    for key in [key for key in fields if key not in ("name", "source")] if keys is None else keys:
        text = fields[key].description or ""
        if key in _CHOICES:
            text += f" One of {', '.join(_CHOICES[key])}."
        if fields[key].annotation in (bool, bool | None) or key in _THIRD_STATES:
            _add_switch(group, key, text)
            continue
        group.add_argument(
            f"--{key}",
            dest=_PREFIX + key,
            action="append" if key in _LISTS else "store",
            default=argparse.SUPPRESS,
            metavar=_METAVARS.get(key, key.upper()),
            help=text + " May be repeated." * (key in _LISTS),
        )
        if key == "images":
            add_absl_forms(group, key, _PREFIX + key)


def add_encoding_flag(parser: argparse.ArgumentParser) -> None:
    """`--encoding`, for a command that reads rows and takes no other setting."""
    text = Settings.model_fields["encoding"].description
    parser.add_argument("--encoding", metavar="NAME", type=_encoding, help=text)


def _encoding(name: str) -> str:
    try:
        return values.known_encoding(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_switch(group: Any, key: str, text: str) -> None:
    common = {"dest": _PREFIX + key, "action": "store_const", "default": argparse.SUPPRESS}
    group.add_argument(f"--{key}", const=True, help=f"{text} Off: --no{key}.", **common)
    add_absl_forms(group, key, _PREFIX + key)
    if word := _THIRD_STATES.get(key):
        group.add_argument(f"--{key}={word}", const=word, help=argparse.SUPPRESS, **common)


def settings_in(namespace: argparse.Namespace) -> dict[str, Any]:
    """The keys that were given as flags, ready for `settings_from`."""
    given = vars(namespace).items()
    flags = {name.removeprefix(_PREFIX): v for name, v in given if name.startswith(_PREFIX)}
    return {key: _read(key, value) for key, value in flags.items()}


def _read(key: str, value: Any) -> Any:
    if key in _LISTS:
        # `--depends_on=` vouches that there is nothing else.
        return [item for item in value if item]
    if key in _STRUCTURED or (key in _MAPS_TOO and str(value).lstrip().startswith("{")):
        from export_pipeline.config.document import parse

        return parse(value, f"--{key}", key)
    return value
