"""The kinds of value that settings are made of."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict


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


def _function(text: str) -> FunctionName:
    if not FunctionName.PATTERN.fullmatch(text):
        raise ValueError("write it as file.py:function or package.module:function")
    return FunctionName(text)


def _source(text: str) -> FunctionName | Location:
    return FunctionName(text) if FunctionName.PATTERN.fullmatch(text) else Location(text)


LocationField = Annotated[str, AfterValidator(Location)]
FunctionField = Annotated[str, AfterValidator(_function)]
SourceField = Annotated[str, AfterValidator(_source)]


class Section(BaseModel):
    """A group of settings: immutable, and closed to unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True)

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
                case list() | tuple():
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
