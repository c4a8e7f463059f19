"""The kinds of value that settings are made of."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    WrapValidator,
    model_validator,
)

from export_pipeline.transforms.text import suggestion


class KeyProblem(ValueError):
    """A fault that lies with one key of a section, so that the message can give its line."""

    def __init__(self, key: Any, message: str) -> None:
        super().__init__(message)
        self.key = key


def known_keys(mapping: Mapping[Any, Any], known: Iterable[str]) -> dict[str, Any]:
    """Returns `mapping` with its keys spelled as in `known`, whatever their letter case."""
    known = list(known)
    found: dict[str, Any] = {}
    for key, value in mapping.items():
        name = str(key).strip().lower()
        if name not in known:
            raise KeyProblem(key, f"unknown key {key!r}. {suggestion(name, known)}")
        if name in found:
            raise KeyProblem(key, f"the key {name!r} is repeated. Keep one of the two.")
        found[name] = value
    return found


class Location(str):
    """A setting that names a file, a folder, a checkpoint prefix, a glob or a URL."""


class FunctionName(str):
    """`file.py:function` or `package.module:function`."""

    PATTERN = re.compile(r"(.+\.py|[^\W\d]\w*(\.[^\W\d]\w*)*):[^\W\d]\w*(\.[^\W\d]\w*)*")

    @property
    def module(self) -> str:
        return self.rpartition(":")[0]

    @property
    def function(self) -> str:
        return self.rpartition(":")[2]

    @property
    def is_file(self) -> bool:
        return self.module.endswith(".py")


class InMemory(FunctionName):
    """A builder in the caller's process, where the stages that need its model must run."""

    model: Callable[[], Any]

    @classmethod
    def of(cls, name: str, model: Callable[[], Any]) -> Self:
        self = cls(f"<memory>:{name}")
        self.model = model
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionName, (str(self),)  # Other stages get only the name.


def _function(text: str) -> FunctionName:
    if not FunctionName.PATTERN.fullmatch(text):
        raise ValueError("write it as file.py:function or package.module:function")
    return FunctionName(text)


def _source(text: str) -> FunctionName | Location:
    return FunctionName(text) if FunctionName.PATTERN.fullmatch(text) else Location(text)


def _path(value: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str) and (not value.strip() or "\0" in value):
        raise ValueError("a path is expected")
    return value


LocationField = Annotated[str, BeforeValidator(_path), AfterValidator(Location)]
FunctionField = Annotated[str, AfterValidator(_function)]
SourceField = Annotated[
    str,
    BeforeValidator(_path),
    AfterValidator(_source),
    WrapValidator(lambda value, read: value if isinstance(value, InMemory) else read(value)),
]


class Section(BaseModel):
    """A group of settings: immutable, and closed to unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        populate_by_name=True,
        str_strip_whitespace=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    @classmethod
    def spelled_keys(cls) -> list[str]:
        """The keys as a config spells them."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        aliases = {
            other: field.alias or name
            for name, field in cls.model_fields.items()
            for other in (name, *getattr(field.validation_alias, "choices", ()))
        }
        spelled = {aliases.get(key, key): value for key, value in given.items()}
        # A key without a value is as good as left out.
        return {k: v for k, v in known_keys(spelled, cls.spelled_keys()).items() if v is not None}

    def map_locations(self, change: Callable[[str], str]) -> Self:
        """Returns a copy with `change` applied to every path, those of `file.py:function` too."""

        def visit(value: Any) -> Any:
            match value:
                case Location():
                    return Location(change(value))
                case FunctionName() if value.is_file:
                    return FunctionName(f"{change(value.module)}:{value.function}")
                case Section():
                    return value.map_locations(change)
                case dict():
                    return {key: visit(item) for key, item in value.items()}
                case list():
                    return type(value)(map(visit, value))
            return value

        return self.model_copy(
            update={name: visit(getattr(self, name)) for name in self.model_fields_set}
        )

    def locations(self) -> list[str]:
        """Every path that these settings name."""
        found: list[str] = []

        def note(location: str) -> str:
            found.append(location)
            return location

        self.map_locations(note)
        return found
