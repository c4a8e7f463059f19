"""The settings of one export."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from export_pipeline.config import values
from export_pipeline.config.fields import (
    FunctionField,
    FunctionName,
    InMemory,
    KeyProblem,
    LocationField,
    Section,
    SourceField,
)
from export_pipeline.config.steps import WeightStep
from export_pipeline.transforms.gate.quality.catalogue import METRICS
from export_pipeline.transforms.precisions import precision_named, precisions_for


class TensorNames(Section):
    """A signature of a TF1 or frozen graph: names for clients, mapped to tensor names."""

    inputs: dict[values.Word, values.Word]
    outputs: dict[values.Word, values.Word] = Field(min_length=1)


class Preprocess(Section):
    """A tf.Transform to analyse (`fn` and `data`), or one that already was (`from`)."""

    fn: FunctionField | None = Field(None, description="The preprocessing_fn, as file.py:function.")
    data: LocationField | None = Field(None, description="The file or glob to analyse.")
    schema_: LocationField | dict[str, values.ColumnTypeField] | None = Field(
        None,
        alias="schema",
        description="A schema.pbtxt, or the types of some columns. Default: inferred.",
    )
    from_: LocationField | None = Field(
        None, alias="from", description="The output folder of an earlier tf.Transform run."
    )

    @model_validator(mode="after")
    def _is_one_form(self) -> Self:
        if self.from_ and (self.fn or self.data or self.schema_):
            raise ValueError("`from` is already analysed, so it takes no `fn`, `data` or `schema`")
        if not self.from_ and not (self.fn and self.data):
            raise ValueError("give both `fn` and `data`, or else `from`")
        return self


class Images(Section):
    """How `serving_images` makes pixels of a file."""

    scale: Literal["0..255", "0..1", "-1..1", "torch", "caffe"] | None = Field(
        None, description="As in training. Default: what the samples show, else 0..255."
    )
    resize: Literal["stretch", "crop", "pad"] = Field(
        "stretch", description="How an image of other proportions is made to fit."
    )
    size: tuple[values.Count, values.Count] | None = Field(
        None, description="Height and width, where the input leaves them open. Default: 224."
    )
    output: values.Word | None = Field(
        None, description="The scores that `class_names` name, where several outputs fit."
    )

    @field_validator("size", mode="before")
    @classmethod
    def _one_side_is_a_square(cls, given: Any) -> Any:
        return (given, given) if isinstance(given, int | str) else given


class Server(Section):
    """How TensorFlow Serving is started."""

    xla: bool = Field(default=False, description="With --xla_cpu_compilation_enabled.")
    batching: bool = Field(default=False, description="With --enable_batching.")


class Bounds(Section):
    """The limits on one metric."""

    at_least: values.Limit | None = Field(None, description="The lowest value that passes.")
    at_most: values.Limit | None = Field(None, description="The highest value that passes.")
    worse_than_live: values.Limit | None = Field(
        None, description="The most that may be lost against the `baseline`."
    )
    worse_than_source: values.Limit | None = Field(
        None, description="The most that may be lost against the source."
    )

    @property
    def given(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> Self:
        if not self.given:
            raise ValueError(f"it sets no limit. Give one of {', '.join(self.spelled_keys())}")
        if self.at_most is not None and (self.at_least or 0) > self.at_most:
            raise ValueError("`at_least` is over `at_most`, so nothing could pass")
        return self


class Settings(Section):
    """One export."""

    name: values.NameField = Field(description="The model's folder inside the output folder.")
    source: SourceField | None = Field(
        None,
        description="A builder (file.py:function), a SavedModel, a folder of versions, a Keras "
        "file, a tf.Transform output, a checkpoint, a frozen graph, an MLflow model, or an "
        "archive of one. A glob gives one export per match.",
    )
    args: dict[str, Any] = Field({}, description="Keyword arguments for the builder.")
    depends_on: Annotated[list[LocationField], values.OneOrMore] | None = Field(
        None, description="Every file that the builder reads. With it, unchanged runs skip tracing."
    )
    signatures: dict[values.Word, values.Word | TensorNames] | None = Field(
        None, min_length=1, description="The signatures to keep, as {new name: old name}."
    )
    output_names: Literal["layers"] | dict[values.Word, values.Word] | None = Field(
        None,
        description="`layers` names a Keras model's outputs after its layers. Or {new name: old}.",
    )
    images: Images | bool | None = Field(
        None,
        description="Add serving_images, which takes JPEG or PNG files: true, or such as "
        "{scale: 0..1, resize: crop}.",
    )
    class_names: LocationField | None = Field(
        None, description="A file of names, one on each line, for serving_images to answer with."
    )
    strip_control_dependencies: bool = Field(
        False, description="Drop asserts, prints and writes that feed no output."
    )
    device: values.DeviceField | None = Field(
        None, description="keep, or a device such as /GPU:0. Default: clear all placements."
    )
    precision: values.PrecisionField | None = Field(
        None, description="How weights are stored and computed with. Default: as in the source."
    )
    keep_float32: values.Words = Field(
        [], description="Patterns of weights or ops that the port leaves alone."
    )
    optimize: bool | None = Field(
        None, description="Fold and fuse the graph. Default: only at the mixed precisions."
    )
    samples: LocationField | dict[str, LocationField] | None = Field(
        None,
        description="Rows for the gate: a file, a glob of shards or a folder of images; "
        "or a map of those by signature.",
    )
    label: values.Word | None = Field(
        None, description="The samples' label column; for images, folder."
    )
    encoding: values.EncodingField | None = Field(
        None, description="Of text files of rows that have no byte-order mark. Default: UTF-8."
    )
    outputs: dict[values.Word, values.KindField] = Field(
        {},
        description="What an output is, where the gate should not guess: logits, probabilities, "
        "multilabel, values, embedding, ranking or ids.",
    )
    max_error: values.Limit | dict[str, values.Limit] | None = Field(
        None, description="The most that max|result - source| / max|source| may be for an output."
    )
    min_agreement: values.Share | dict[str, values.Share] | None = Field(
        None, description="The least share of equal values and equal top classes, from 0 to 1."
    )
    max_accuracy_drop: values.Share | None = Field(
        None, description="The most accuracy that may be lost on labelled samples, from 0 to 1."
    )
    allow_nan: values.Words = Field(
        [], description="Patterns of weights that are meant to hold NaN or infinity."
    )
    quality: dict[values.MetricField, Bounds] = Field(
        {}, description="Limits on metrics, such as {auc: {at_least: 0.9, worse_than_live: 0.005}}."
    )
    slices: values.Words = Field(
        [], description="Columns of the samples, for each of whose values quality must hold too."
    )
    baseline: values.BaselineField = Field(
        "live",
        description="What the result may be no worse than: live (the default), none, the number "
        "of a version, or a model.",
    )
    compatible: bool = Field(
        True, description="Refuse signatures that would break the live version's clients."
    )
    verify: values.VerifyField = Field(
        "outputs", description="What the gate checks. Default: outputs."
    )
    weights: Annotated[list[WeightStep], values.OneOrMore] = Field(
        [], description="Steps that change the weights before the port, in order."
    )
    preprocess: Preprocess | None = Field(
        None, description="A tf.Transform to put in front of the model: {fn, data} or {from}."
    )
    format: values.FormatField = Field(
        "savedmodel", description="What to publish. Default: savedmodel."
    )
    version_number: values.VersionNumber | None = Field(
        None, description="The number to publish under. Default: the next one."
    )
    keep_versions: values.Count | None = Field(
        None, description="How many versions to keep after publishing. Default: all."
    )
    served: bool = Field(True, description="List the model in the models.config that `run` writes.")
    timeout: values.Seconds | None = Field(None, description="Seconds that one export may take.")
    warmup: values.WarmupField = Field(
        True,
        description="Store made-up warm-up requests in the samples' shapes (the default), or with "
        "`samples` real rows.",
    )
    server: Server = Field(
        Server(), description="How the server is started. Default: {xla: false, batching: false}."
    )
    metadata: values.MetadataField = Field(
        {}, description="Your own notes for the manifest, such as {commit: ab12, epoch: 7}."
    )
    trust_lambda_layers: bool = Field(
        False, description="Run the Python bytecode of Lambda layers in a Keras file."
    )

    @property
    def to_train_on(self) -> bool:
        """Whether the result is one to go on training from, and not to serve."""
        return self.format != "savedmodel"

    @property
    def adds_images(self) -> bool:
        return bool(self.class_names if self.images is None else self.images)

    @property
    def image_recipe(self) -> dict[str, Any]:
        return self.images.model_dump(exclude_none=True) if isinstance(self.images, Images) else {}

    def map_samples(self, change: Callable[[str], str]) -> str | dict[str, str] | None:
        """`samples`, with `change` applied to each location."""
        if isinstance(self.samples, dict):
            return {name: change(location) for name, location in self.samples.items()}
        return self.samples and change(self.samples)

    @field_validator("signatures", mode="before")
    @classmethod
    def _names_alone_are_kept(cls, given: Any) -> Any:
        given = [given] if isinstance(given, str) else given
        if isinstance(given, list | tuple) and all(isinstance(name, str) for name in given):
            return {name: name for name in given}
        return given

    @field_validator("quality")
    @classmethod
    def _shares_end_at_one(cls, quality: dict[str, Bounds]) -> dict[str, Bounds]:
        for metric, bounds in quality.items():
            if METRICS[metric].is_share and (most := max(bounds.given.values())) > 1:
                raise ValueError(f"{metric} runs from 0 to 1, so write {most:g} as {most:g}%")
        return quality

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        if not self.source and not self.preprocess:
            raise ValueError("it has no `source`. Give one, or `preprocess` for a transform alone")
        for key, reason in idle_keys(dict(self)).items():
            raise KeyProblem(key, f"`{key}` {reason}")
        if precision_named(self.precision).is_searched and self.verify != "outputs":
            raise KeyProblem("verify", "`precision: auto` asks the gate, so keep `verify: outputs`")
        if self.to_train_on and self.preprocess:
            raise KeyProblem("format", f"`format: {self.format}` cannot hold `preprocess`")
        needs_live = any("worse_than_live" in bounds.given for bounds in self.quality.values())
        if self.to_train_on and self.baseline == "live" and needs_live:
            raise KeyProblem(
                "quality",
                f"`format: {self.format}` is not served, so `worse_than_live` needs a `baseline`",
            )
        allowed = precisions_for(self.format)
        if self.precision not in (None, *allowed):
            raise KeyProblem(
                "format",
                f"`precision: {self.precision}` needs `format: savedmodel`. The {self.format} "
                f"format keeps float32 weights to train on, and takes {' or '.join(allowed)}",
            )
        if "__saved_model_init_op" in (self.signatures or {}):
            raise KeyProblem("signatures", "the name __saved_model_init_op is TensorFlow's own")
        return self


def idle_keys(given: Mapping[str, Any]) -> dict[str, str]:
    """The keys that are set but could do nothing for lack of another, each with the reason."""
    idle = {}
    source = str(given.get("source") or "").strip()
    is_builder = isinstance(given.get("source"), InMemory) or FunctionName.PATTERN.fullmatch(source)
    if given.get("args") and not is_builder:
        idle["args"] = "are for a builder, and `source` is not one (file.py:function)"
    if given.get("weights") and not source:
        idle["weights"] = "change a model, and there is no `source`"
    if given.get("output_names") and not source:
        idle["output_names"] = "rename a model's outputs, and there is no `source`"
    is_served = str(given.get("format") or "savedmodel").strip().lower() == "savedmodel"
    if given.get("preprocess") or not is_served:
        why = "is for a SavedModel that takes pixels, so not with `preprocess` or another `format`"
        idle |= {key: why for key in ("images", "class_names") if given.get(key)}
    elif given.get("class_names") and given.get("images") is False:
        idle["class_names"] = "are what serving_images answers with, and `images` is false"
    if given.get("label") and not given.get("samples"):
        idle["label"] = "names a column of `samples`, and there are none"
    if given.get("warmup") == "samples" and not given.get("samples"):
        idle["warmup"] = "is to hold rows of `samples`, and there are none"
    is_labelled = given.get("label") and "label" not in idle
    if given.get("max_accuracy_drop") is not None and not is_labelled:
        idle["max_accuracy_drop"] = "needs `samples` and their `label`"
    measuring = [key for key in ("quality", "slices") if given.get(key)]
    if values.baseline_named(given.get("baseline", "live")) not in ("live", "none"):
        measuring.append("baseline")
    if not is_labelled:
        idle |= dict.fromkeys(measuring, "needs `samples` and their `label`")
    elif str(given.get("verify") or "").strip().lower() in ("load", "none"):
        idle |= dict.fromkeys(measuring, "needs the model's answers, so keep `verify: outputs`")
    return idle
