"""Single values of the config: their ranges, and the other ways in which people spell them."""

import codecs
import json
import re
import unicodedata
from collections.abc import Collection, Mapping, Set
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
)

from export_pipeline.config.fields import LocationField
from export_pipeline.transforms import strict_json
from export_pipeline.transforms.gate.kinds import Kind
from export_pipeline.transforms.gate.quality.catalogue import METRICS
from export_pipeline.transforms.precisions import PRECISIONS
from export_pipeline.transforms.text import suggestion

Verify = Literal["outputs", "load", "none"]
Format = Literal["savedmodel", "keras", "checkpoint"]
ColumnType = Literal["int64", "float32", "string"]

PRECISION_SPELLINGS = {word: name for name, one in PRECISIONS.items() for word in one.spellings}
_DEVICE = re.compile(
    r"(?P<host>(/job:[a-z]\w*)?(/replica:\d+)?(/task:\d+)?)"
    r"(/(?P<short>cpu|gpu|tpu)(:(?P<index>\d+))?|/device:(?P<long>[a-z]\w*:\d+))?",
    re.IGNORECASE | re.ASCII,
)
_LONGEST_NAME_BYTES = 200
_MOST_METADATA_BYTES = 64 << 10


def _one_of(
    choices: Collection[str], spellings: Mapping[str, str] | None = None
) -> BeforeValidator:
    def bare(word: str) -> str:
        return re.sub(r"[\s_-]", "", word.lower())

    meanings = {choice: choice for choice in choices} | dict(spellings or {})
    by_bare = {bare(spelling): meaning for spelling, meaning in meanings.items()}

    def read(value: Any) -> str:
        if meaning := by_bare.get(bare(str(value))):
            return meaning
        raise ValueError(f"{value!r} is not known. {suggestion(str(value), choices)}")

    return BeforeValidator(read)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"a number is expected, not {str(value).lower()}")
    if not isinstance(value, str):
        return value
    text = value.strip()
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the comma in {text} can be read in two ways. Write it without one")
    if re.fullmatch(r"\d+,\d+", text):
        return text.replace(",", ".")
    if re.fullmatch(r"[\d.]+[eE]\+?\d+", text):
        return float(text)
    return text


def _share(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d+([.,]\d+)?\s*%", value.strip()):
        return f"{_number(value.strip()[:-1])}e-2"
    return _number(value)


def _name(name: str) -> str:
    if name in ("", "..") or re.search(r"[/\\]", name):
        raise ValueError(
            f"{name!r} would not be a folder directly inside the output folder. "
            "Use a plain name, without slashes"
        )
    if name.startswith(".") or name == "models.config":
        raise ValueError(f"{name!r} is kept for the output folder's own files. Choose another")
    if any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise ValueError(f"{name!r} holds a control character. Take it out")
    if len(name.encode()) > _LONGEST_NAME_BYTES:
        raise ValueError(f"it is longer than the limit of {_LONGEST_NAME_BYTES} bytes")
    return name


def _device(text: str) -> str:
    if text.lower() == "keep":
        return "keep"
    match = _DEVICE.fullmatch("/" + text.removeprefix("/"))
    if not match:
        raise ValueError(f"{text!r} is not a device. Write keep, or one such as /CPU:0 or /GPU:0")
    if match["short"]:
        return f"{match['host']}/{match['short'].upper()}:{match['index'] or 0}"
    return match["host"] + (f"/device:{match['long'].upper()}" if match["long"] else "")


def known_encoding(name: str) -> str:
    """Python's own name for a text encoding."""
    try:
        "text".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is no encoding. Write one such as cp1252 or cp1251") from None
    return codecs.lookup(name).name


def _warmup(value: Any, read: ValidatorFunctionWrapHandler) -> Any:
    try:
        return read(value)
    except ValidationError:
        raise ValueError(f"{value!r} is not known. Write true, false or samples") from None


def baseline_named(value: Any) -> Any:
    """`live` or `none`, however it is spelled. Anything else stays as it is."""
    word = str(value).strip().lower()
    return {"live": "live", "none": "none", "false": "none"}.get(word, value)


def _metadata(notes: dict[str, Any]) -> Any:
    """As the manifest will hold them: NumPy's numbers become plain ones, and dates text."""
    try:
        text = strict_json.dumps(notes, non_finite_as_text=True)
    except RecursionError:
        raise ValueError("it is nested too deeply, or holds itself") from None
    if len(text) > _MOST_METADATA_BYTES:
        raise ValueError(f"it is over the limit of {_MOST_METADATA_BYTES >> 10} KiB")
    return json.loads(text)


def _as_list(value: Any) -> Any:
    if isinstance(value, Set):  # Its order changes from run to run, and would change the key.
        return sorted(value, key=str)
    return value if isinstance(value, list | tuple | Mapping) else [value]


PrecisionField = Annotated[
    str,
    _one_of(PRECISIONS, PRECISION_SPELLINGS),
    WithJsonSchema({"enum": list(PRECISIONS), "type": "string"}),
]
VerifyField = Annotated[Verify, _one_of(get_args(Verify))]
FormatField = Annotated[Format, _one_of(get_args(Format), {"ckpt": "checkpoint"})]
KindField = Annotated[Kind, _one_of(get_args(Kind))]
ColumnTypeField = Annotated[
    ColumnType,
    _one_of(
        get_args(ColumnType),
        {"int": "int64", "float": "float32", "str": "string", "text": "string"},
    ),
]
WarmupField = Annotated[bool | Literal["samples"], WrapValidator(_warmup)]
NameField = Annotated[str, AfterValidator(_name)]
DeviceField = Annotated[str, AfterValidator(_device)]
EncodingField = Annotated[str, AfterValidator(known_encoding)]
MetadataField = Annotated[dict[str, Any], AfterValidator(_metadata)]
Word = Annotated[str, Field(min_length=1)]
Limit = Annotated[float, Field(ge=0), BeforeValidator(_share)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_share)]
Seconds = Annotated[float, Field(gt=0, le=1e6), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
VersionNumber = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_number)]
MetricField = Annotated[
    str,
    _one_of(METRICS, {"roc_auc": "auc"}),
    WithJsonSchema({"enum": list(METRICS), "type": "string"}),
]
BaselineField = Annotated[
    Literal["live", "none"] | VersionNumber | LocationField,
    Field(union_mode="left_to_right"),
    BeforeValidator(baseline_named),
]
OneOrMore = BeforeValidator(_as_list)
Words = Annotated[list[Word], OneOrMore]
