"""The precisions that a model can be ported to. Importing this does not import TensorFlow."""

from dataclasses import dataclass

from export_pipeline.transforms.errors import ExportError


@dataclass(frozen=True)
class Precision:
    name: str
    storage: str | None
    """The type that weights are stored in, or None where a search chooses one for each."""
    max_error: float
    """The gate's default limit."""
    spellings: tuple[str, ...] = ()
    typical_error: float = 0.1
    """The most that a column of values may be off on average, as a share of its spread."""
    min_agreement: float = 0.99
    """The gate's default limit, where the precision changes."""
    compute: str = "float32"
    """The type that matmuls and convolutions run in."""
    formats: tuple[str, ...] = ("savedmodel",)

    @property
    def is_narrow(self) -> bool:
        return self.storage != "float32"

    @property
    def is_mixed(self) -> bool:
        return self.compute != "float32"

    @property
    def needs_samples(self) -> bool:
        """Whether the harm that it does depends too much on the inputs for made-up ones to show."""
        return self.is_mixed or self.storage in (None, "int8")

    @property
    def is_searched(self) -> bool:
        """Whether its plan is found by asking the gate."""
        return self.storage is None or self.is_calibrated

    @property
    def is_calibrated(self) -> bool:
        return self.compute == "int8"


_TRAINABLE = ("savedmodel", "keras")
_TABLE = (
    Precision(
        "float32",
        "float32",
        1e-5,
        ("fp32", "f32", "single"),
        typical_error=0.01,
        formats=(*_TRAINABLE, "checkpoint"),
    ),
    Precision("float16", "float16", 0.01, ("fp16", "f16", "half"), typical_error=0.03),
    Precision("bfloat16", "bfloat16", 0.05, ("bf16",)),
    Precision("int8", "int8", 0.1, ("i8",)),
    Precision(
        "mixed_float16", "float16", 0.05, ("mixed_fp16",), compute="float16", formats=_TRAINABLE
    ),
    Precision(
        "mixed_bfloat16", "bfloat16", 0.05, ("mixed_bf16",), compute="bfloat16", formats=_TRAINABLE
    ),
    Precision("mixed_int8", "int8", 0.5, min_agreement=0.97, compute="int8"),
    Precision("auto", None, 0.01, typical_error=0.03),
)
PRECISIONS = {precision.name: precision for precision in _TABLE}
"""Where a model holds several types, it counts as the last of them that is listed here."""

SEARCHED_STORAGE = ("float16", "int12", "int10", "int8")
"""What a search tries in place of float32, largest first. Most weights do well in the first."""


def precision_named(name: str | None) -> Precision:
    """None, which leaves a model as it is, asks for as little as float32 does."""
    if name and name not in PRECISIONS:
        raise ExportError(f"{name!r} is not a precision. Choose from {', '.join(PRECISIONS)}.")
    return PRECISIONS[name or "float32"]


def precisions_for(output_format: str) -> list[str]:
    return [name for name, precision in PRECISIONS.items() if output_format in precision.formats]
