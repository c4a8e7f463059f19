"""The settings of one export."""

from typing import Any, Literal

from pydantic import Field

from export_pipeline.config.fields import FunctionField, LocationField, Section, SourceField
from export_pipeline.config.steps import WeightStep

Precision = Literal[
    "float32", "float16", "bfloat16", "int8", "mixed_float16", "mixed_bfloat16", "auto"
]


class TensorNames(Section):
    """A signature of a TF1 checkpoint's graph: names for clients, mapped to tensor names."""

    inputs: dict[str, str]
    outputs: dict[str, str]


class Preprocess(Section):
    """A tf.Transform to analyse (`fn` and `data`), or one that already was (`from`)."""

    fn: FunctionField | None = None
    data: LocationField | None = None
    schema_: LocationField | None = Field(None, alias="schema")
    from_: LocationField | None = Field(None, alias="from")


class Settings(Section):
    """One export."""

    name: str
    source: SourceField | None = None
    args: dict[str, Any] = {}
    depends_on: list[LocationField] | None = None
    signatures: dict[str, str | TensorNames] | None = None
    strip_control_dependencies: bool = False
    device: str | None = None
    precision: Precision | None = None
    keep_float32: list[str] = []
    samples: LocationField | dict[str, LocationField] | None = None
    label: str | None = None
    max_error: float | dict[str, float] | None = None
    min_agreement: float | dict[str, float] | None = None
    max_accuracy_drop: float | None = None
    verify: Literal["outputs", "load", "none"] = "outputs"
    weights: list[WeightStep] = []
    preprocess: Preprocess | None = None
    format: Literal["savedmodel", "keras", "checkpoint"] = "savedmodel"
    version_number: int | None = None
    keep_versions: int | None = None
    timeout: float | None = None
    warmup: bool = True
    trust_lambda_layers: bool = False
