"""Everything that decides an export's result, as digests that can be compared one by one."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import export_pipeline
from export_pipeline.config.fields import FunctionName, Location, Section
from export_pipeline.config.settings import Settings
from export_pipeline.plan.inputs import Checksums, Inputs
from export_pipeline.reads.record import Read, digests, module_file
from export_pipeline.transforms.hashing import digest
from export_pipeline.transforms.precisions import precision_named
from export_pipeline.versions.rollbacks import same_source

TRACED = "traced model"
"""The part that stands for a builder without `depends_on`: the model that came out."""

FILES_READ = "files read"
"""The part that, with `depends_on`, stands for the modules and assets that a builder read."""

_ALSO_READ, _ARGS_ORDER = "other files read", "order of args"
_NOT_IN_FIRST_RELEASE = (_ALSO_READ, _ARGS_ORDER)

_LIBRARIES = ("tensorflow", "keras", "tf-keras", "tensorflow-transform", "numpy", "ml-dtypes")
_NO_EFFECT = (
    "metadata",
    "name",
    "version_number",
    "keep_versions",
    "timeout",
    "baseline",
    "compatible",
    "served",
)
_BUILDER_KEYS = ("source", "args", "depends_on")
_OTHER_SOURCES = ("weights", "preprocess")
_ROWS = ("samples", "label", "encoding")
_LIMITS = ("outputs", "max_error", "min_agreement", "max_accuracy_drop", "quality", "slices")

# Holds that users have stored hash these keys in this order, set or not. Never add to them.
_ALWAYS_COUNTED = {
    "Preprocess": "fn data schema_ from_",
    "WeightStep": "restore blend average remap_vocabulary finetune",
    "Restore": "scope into rename ignore from_",
    "Blend": "scope into rename ignore with_ rate",
    "Average": "scope into rename ignore from_ last",
    "RemapVocabulary": "variable old new axis initial offset",
    "Finetune": "data label loss from_logits optimizer learning_rate l2 steps batch_size window "
    "patience min_delta train signature output",
}


@functools.cache
def libraries() -> dict[str, str]:
    """The versions installed here, read without importing them."""
    versions = {"export-pipeline": export_pipeline.__version__}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


@dataclass(frozen=True)
class Identity:
    """Two exports whose parts and libraries are equal give equal results."""

    parts: dict[str, str]
    """A digest for each setting that is not at its default, over the content of its files."""

    awaited: str | None = None
    """For a builder, the part that is known only after tracing."""

    code: str = ""
    """A digest of a builder's own file and arguments, whether or not these are among the parts."""

    secret: str = ""
    """Follows from a builder's own file and arguments, and from nothing in a manifest."""

    traced: tuple[str, str] | None = None
    """Digests of the model that a builder made, and of its weights alone."""

    analysis: tuple[str, ...] = ()
    """What `preprocess` was analysed from. Two analyses of the same never give the same bytes."""

    held: dict[str, str] = field(default_factory=dict)
    """What stands for the model's files in `source_key`, in place of their parts."""

    @property
    def key(self) -> str:
        return digest([sorted(self.parts.items()), sorted(libraries().items())])

    @property
    def source_key(self) -> str:
        """What a rollback holds back: the model that went in, however it is ported or checked.

        It is a list of marks, since no one digest of a builder's model outlasts both an edit to a
        comment and a TensorFlow that builds the same graph differently.
        """
        return _as_key(self._marks())

    def with_part(self, part: str) -> Self:
        """Returns a copy in which `part` is the digest of what was awaited."""
        assert self.awaited
        return replace(self, parts=self.parts | {self.awaited: part}, awaited=None)

    def with_reads(self, reads: Sequence[Read]) -> Self:
        """`with_part`, for a builder with `depends_on`."""
        code, others = digests(reads)
        more = {_ALSO_READ: others} if others else {}
        return replace(self, parts=self.parts | more).with_part(code)

    def marked(self, traced: str, weights: str) -> Self:
        """Returns a copy that also knows a builder's model by what came out of tracing."""
        return replace(self, traced=(traced, weights))

    def has_source(self, source_key: str) -> bool:
        """Whether `source_key`, of an earlier export, stands for the same model as this one."""
        parts = {
            name: part for name, part in self.parts.items() if name not in _NOT_IN_FIRST_RELEASE
        }
        ours = self._marks() | replace(self, parts=parts, analysis=self.analysis[:1])._marks()
        return same_source(_as_key(ours), source_key)

    def has_settings(self, parts: Mapping[str, str], settings: Settings) -> bool:
        """Whether an earlier export of this source was ported alike, however it was checked."""
        precision = precision_named(settings.precision)
        ignored = {*_BUILDER_KEYS, *_OTHER_SOURCES, "verify", "metadata"}
        if not precision.is_searched:
            ignored |= {*_ROWS, *_LIMITS}
        names = Settings.model_fields.keys() - ignored
        return all(self.parts.get(name) == parts.get(name) for name in names)

    def differences(self, parts: Mapping[str, Any], versions: Mapping[str, str]) -> list[str]:
        """How this export differs from an earlier one, as far as can be known yet."""
        unknown = (self.awaited, _ALSO_READ) if self.awaited else ()
        names = [name for name in self.parts | dict(parts) if name not in unknown]
        changed = [name for name in names if self.parts.get(name) != parts.get(name)]
        upgrades = [
            f"{name} {versions.get(name, 'absent')} -> {libraries().get(name, 'absent')}"
            for name in libraries() | dict(versions)
            if versions.get(name) != libraries().get(name)
        ]
        return [f"{', '.join(changed)} changed"] * bool(changed) + upgrades

    def _marks(self) -> dict[str, str]:
        """Each mark, with a digest of the libraries if it holds only under others."""
        marks = {
            self._of_model(*_BUILDER_KEYS, FILES_READ, TRACED, optional=_NOT_IN_FIRST_RELEASE): ""
        }
        if self.traced:
            (whole, weights), others = self.traced, self._of_model()
            marks[digest([whole, others])[:32]] = ""
            installed = digest(sorted(libraries().items()))[:8]
            marks[digest([weights, self.code, others])[:32]] = installed
        return marks

    def _of_model(self, *names: str, optional: Sequence[str] = ()) -> str:
        parts = self.parts | self.held | ({"preprocess": self.analysis[0]} if self.analysis else {})
        found = [parts.get(name) for name in (*names, *_OTHER_SOURCES)]
        found += [parts[name] for name in optional if name in parts]
        return digest([*found, *self.analysis[1:]])[:32]


def _as_key(marks: Mapping[str, str]) -> str:
    return " ".join(mark + f"@{under}" * bool(under) for mark, under in marks.items())


def identify(
    settings: Settings, inputs: Inputs, checksums: Checksums, import_path: Sequence[str]
) -> Identity:
    """The identity of an export, as far as it can be known without running anything."""
    parts = {
        key: digest(_described(settings, key, inputs, checksums))
        for key in _counted_keys(settings)
        if key not in _NO_EFFECT
    }
    builder = settings.source
    keys = _OTHER_SOURCES if isinstance(builder, FunctionName) else ("source", *_OTHER_SOURCES)
    held = {
        key: digest(_described(settings, key, inputs, checksums, held=True))
        for key in parts.keys() & keys
    }
    if not isinstance(builder, FunctionName):
        return Identity(parts, held=held)
    own = _described(settings, "source", inputs, checksums)
    if not builder.is_file and (file := module_file(builder.module, import_path)):
        parts["source"] = digest(own := [builder, checksums.of([file])])
    code = digest([parts["source"], parts.get("args")])
    if settings.depends_on is not None:
        if len(names := list(settings.args)) > 1:
            parts[_ARGS_ORDER] = digest([names.index(name) for name in sorted(names)])
        secret = digest([own, _described(settings, "args", inputs, checksums)])
        return Identity(parts, FILES_READ, code, secret, held=held)
    parts = {key: parts[key] for key in parts if key not in _BUILDER_KEYS}
    return Identity(parts, TRACED, code, held=held)


def _described(
    settings: Settings, key: str, inputs: Inputs, checksums: Checksums, held: bool = False
) -> Any:
    """The value of a setting, with the content of its files in place of their paths."""

    content = functools.partial(inputs.content, checksums=checksums, held=held)

    def visit(value: Any) -> Any:
        match value:
            case Location():
                return content(value, named=key != "source")
            case FunctionName() if value.is_file:
                return [value.function, content(value.module, named=False)]
            case Section():
                return {name: visit(getattr(value, name)) for name in _counted_keys(value)}
            case dict():
                return {name: visit(item) for name, item in value.items()}
            case list() | tuple():
                return [visit(item) for item in value]
        return value

    described = visit(getattr(settings, key))
    return sorted(described.items()) if isinstance(described, dict) else described


def _counted_keys(section: Section) -> list[str]:
    """A key at its default is left out, so that adding one to a section lifts no hold."""
    always = _ALWAYS_COUNTED.get(type(section).__name__, "").split()
    fields = type(section).model_fields
    return always + [k for k, value in section if k not in always and value != fields[k].default]
