"""The steps under `weights`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, AliasChoices, Field, model_validator

from export_pipeline.config.fields import LocationField, Section
from export_pipeline.config.values import OneOrMore


def _scope(text: str) -> str:
    return text.strip().strip("/")


Names = Annotated[list[str], OneOrMore]
Scope = Annotated[str, AfterValidator(_scope)]


class Matched(Section):
    """How stored weights are paired with the model's."""

    scope: Scope = Field("", description="Take only the stored weights under this prefix.")
    into: Scope = Field("", description="Change only the model's weights under this prefix.")
    rename: dict[str, str] = Field({}, description="Parts of stored names, to the model's.")
    ignore: Names = Field([], description="Patterns of weights to leave out, on either side.")


class Restore(Matched):
    """Takes the weights of a checkpoint, of the newest in a folder, or of a SavedModel."""

    from_: LocationField = Field(alias="from")


class Blend(Matched):
    """Sets each weight to (1 - rate) * current + rate * other."""

    with_: LocationField | None = Field(
        None, alias="with", description="Left out, the other side is `scope` of the model itself."
    )
    rate: float = Field(1.0, ge=0, le=1)

    @model_validator(mode="after")
    def _has_another_side(self) -> Self:
        if self.with_ is None and self.scope in ("", self.into):
            raise ValueError("give `with`, or a `scope` and an `into` that differ")
        return self


class Average(Matched):
    """Sets each weight to its mean over several checkpoints."""

    from_: Annotated[list[LocationField], OneOrMore] = Field(alias="from", min_length=1)
    last: int | None = Field(None, ge=1, description="How many of the newest; default: all.")


class RemapVocabulary(Section):
    """Moves rows with their tokens, from one vocabulary file to another."""

    variable: Annotated[list[str] | dict[str, int], OneOrMore] = Field(
        min_length=1, description="One variable, a list of them, or a map to the axis of each."
    )
    old: LocationField
    new: LocationField
    axis: int | list[int] = 0
    initial: Literal["mean", "zeros"] | float = Field(
        "mean", description="What new tokens start from; `mean` is that of the old tokens' rows."
    )
    offset: int | None = Field(
        None, ge=0, description="Rows before the first token; default: as the model's table says."
    )

    @model_validator(mode="after")
    def _one_axis_each(self) -> Self:
        if isinstance(self.axis, list) and len(self.axis) != len(self.variable):
            raise ValueError("give one `axis` for all the variables, or one for each")
        if isinstance(self.variable, dict) and self.axis != 0:
            raise ValueError("`variable` already gives each axis; leave `axis` out")
        return self

    @property
    def axes(self) -> dict[str, int]:
        """The vocabulary's axis, by variable."""
        if isinstance(self.variable, dict):
            return self.variable
        axes = self.axis if isinstance(self.axis, list) else [self.axis] * len(self.variable)
        return dict(zip(self.variable, axes, strict=True))


class Finetune(Section):
    """A short training run through one signature."""

    data: LocationField
    label: str | None = Field(None, description="Default: the export's own `label`.")
    loss: str = Field(description="The name of a Keras loss.")
    from_logits: bool | None = Field(None, description="Default: judged from the first outputs.")
    optimizer: str = "adam"
    learning_rate: float = Field(0.001, gt=0)
    l2: float = Field(0.0, ge=0)
    steps: int = Field(1000, ge=1, validation_alias=AliasChoices("steps", "max_steps"))
    batch_size: int = Field(32, ge=1)
    window: int = Field(10, ge=1)
    patience: int = Field(50, ge=1)
    min_delta: float = Field(0.0, ge=0)
    train: Names = Field([], description="Patterns of weights to train; default: all trainable.")
    signature: str | None = None
    output: str | None = None


Step = Restore | Blend | Average | RemapVocabulary | Finetune


class WeightStep(Section):
    """One step: exactly one of its keys is set."""

    restore: Restore | None = None
    blend: Blend | None = None
    average: Average | None = None
    remap_vocabulary: RemapVocabulary | None = None
    finetune: Finetune | None = None

    @model_validator(mode="after")
    def _is_one_step(self) -> Self:
        if sum(step is not None for _, step in self) != 1:
            names = ", ".join(type(self).model_fields)
            raise ValueError(f"each item of the list is exactly one of {names}")
        return self

    @property
    def kind(self) -> str:
        return next(name for name, step in self if step is not None)

    @property
    def step(self) -> Step:
        return getattr(self, self.kind)
