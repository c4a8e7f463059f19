"""From a config file, or a mapping of keys, to checked settings with absolute paths."""

import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from export_pipeline import storage
from export_pipeline.config import document, paths
from export_pipeline.config.fields import FunctionName, KeyProblem, Location, known_keys
from export_pipeline.config.problems import Problem, line_of, problems_in
from export_pipeline.config.settings import Settings, idle_keys
from export_pipeline.transforms.errors import ExportError, UsageError
from export_pipeline.transforms.samples.decoding import read_text
from export_pipeline.transforms.text import suggestion
from export_pipeline.transforms.traversal import map_leaves

_PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class Config:
    """A config file, with its defaults merged, its globs expanded and its paths absolute."""

    output: str
    exports: list[Settings]
    folder: Path
    served_from: str | None = None


class _Problems(Exception):
    def __init__(self, *problems: Problem) -> None:
        self.problems = problems

    def for_user(self, origin: str | None) -> UsageError:
        ordered = sorted(dict.fromkeys(self.problems), key=lambda problem: problem.line or 0)
        lines = [problem.sentence(origin) for problem in ordered[:_PROBLEMS_SHOWN]]
        if len(ordered) > _PROBLEMS_SHOWN:
            lines.append(f"And {len(ordered) - _PROBLEMS_SHOWN} more.")
        return UsageError("\n".join(lines))


@dataclass(frozen=True)
class _Export:
    settings: Settings
    keys: Mapping[str, Any]
    line: int | None


def load_config(path: str | Path, *, only: Sequence[str] = ()) -> Config:
    """Reads a config, or raises a UsageError that lists its faults by line.

    `only` selects exports by name or pattern; the files of the others need not be there.
    """
    file = Path(paths.absolute(str(path), Path.cwd()))
    try:
        text = read_text(file, document.MAX_CHARACTERS)
    except ExportError as error:
        raise UsageError(str(error)) from error
    try:
        top = _top_level(document.parse(text, str(path)))
        exports = _all_exports(top, file.parent)
        _refuse(_shared_names(exports))
        exports = _selected(exports, only)
        _refuse([problem for export in exports for problem in _missing_files(export)])
    except _Problems as found:
        raise found.for_user(str(path)) from None
    output = paths.absolute(top["output"].strip(), file.parent)
    settings = [export.settings for export in exports]
    return Config(output, settings, file.parent, top.get("served_from"))


def settings_from(
    mapping: Mapping[str, Any], base: str | Path, *, check_files: bool = True
) -> Settings:
    """One export's settings, with paths taken from the folder `base`. Raises UsageError."""
    try:
        export = _Export(_validated(mapping, Path(base), None), mapping, None)
        _refuse(list(_missing_files(export)) if check_files else [])
    except _Problems as found:
        raise found.for_user(None) from None
    return export.settings


def _refuse(problems: Sequence[Problem]) -> None:
    if problems:
        raise _Problems(*problems)


def _section(given: Any, known: Sequence[str], what: str, line: int | None) -> document.Map:
    if not isinstance(given, Mapping):
        raise _Problems(Problem(line, f"{what} must be a map, with keys such as `{known[0]}`"))
    section = document.Map()
    try:
        section.update(known_keys(given, known))
    except KeyProblem as problem:
        raise _Problems(Problem(line_of(given, problem.key), str(problem))) from None
    section.lines = {key: line_of(given, key) or 1 for key in section}
    return section


def _top_level(given: Any) -> document.Map:
    if given is None:
        raise _Problems(Problem(None, "it is empty. A config has `output` and `exports`"))
    for key in given if isinstance(given, Mapping) else ():
        if key in Settings.spelled_keys():
            text = f"`{key}` is a key of one export. Put it under `exports` or `defaults`"
            raise _Problems(Problem(line_of(given, key), text))
    if isinstance(given, dict):
        # These serve editors, and anchors that the exports refer to.
        for key in [key for key in given if key == "$schema" or key.startswith("x-")]:
            del given[key]
    top = _section(given, ("output", "served_from", "defaults", "exports"), "a config", 1)
    output = top.get("output")
    if not isinstance(output, str) or not output.strip() or "\0" in output:
        text = "`output` must name the folder, gs:// or s3:// location to publish to"
        raise _Problems(Problem(line_of(top, "output"), text))
    if problem := paths.output_problem(output.strip()):
        raise _Problems(Problem(line_of(top, "output"), f"`output`: {problem}"))
    if top.get("served_from") is not None:
        if problem := paths.served_from_problem(top["served_from"]):
            raise _Problems(Problem(line_of(top, "served_from"), f"`served_from`: {problem}"))
        top["served_from"] = top["served_from"].strip()
    if not isinstance(top.get("exports"), list) or not top["exports"]:
        text = "`exports` must list one export or more, each starting with `- name:`"
        raise _Problems(Problem(line_of(top, "exports"), text))
    return top


def _all_exports(top: document.Map, base: Path) -> list[_Export]:
    keys = Settings.spelled_keys()
    defaults = _section(top.get("defaults") or {}, keys, "`defaults`", line_of(top, "defaults"))
    exports: list[_Export] = []
    problems: list[Problem] = []
    for index, entry in enumerate(top["exports"]):
        line = line_of(top["exports"], index)
        try:
            merged = _with_defaults(_section(entry, keys, "an export", line), defaults)
            settings = _validated(merged, base, line)
            exports += _expanded(_Export(settings, merged, line))
        except _Problems as found:
            problems += found.problems
    _refuse(problems)
    return exports


def _with_defaults(own: document.Map, defaults: document.Map) -> document.Map:
    """An export's own keys win whole. A default that could do nothing for it is passed over."""
    merged = document.Map()
    merged.update(defaults | own)
    merged.lines = defaults.lines | own.lines
    for key in idle_keys(merged).keys() - own.keys():
        del merged[key]
    return merged


def _validated(keys: Mapping[str, Any], base: Path, line: int | None) -> Settings:
    try:
        settings = Settings.model_validate(keys)
    except ValidationError as error:
        raise _Problems(*problems_in(error, keys, line)) from None
    return settings.map_locations(lambda location: paths.absolute(location, base))


def _source_path(settings: Settings) -> str | None:
    if isinstance(settings.source, FunctionName):
        return settings.source.module if settings.source.is_file else None
    return settings.source


def _expanded(export: _Export) -> Iterator[_Export]:
    """One export for each match of the source, with `{stem}` filled in."""
    settings, line = export.settings, line_of(export.keys, "source")
    pattern = _source_path(settings)
    if pattern is None or not (paths.is_glob(pattern) or "{stem}" in settings.name):
        if "{stem}" in settings.name:
            raise _Problems(Problem(export.line, "{stem} needs a `source` that is a path or glob"))
        yield export
        return
    found = storage.glob(pattern) if paths.is_glob(pattern) else [pattern]
    if not found:
        raise _Problems(Problem(line, f"`source`: nothing matches {pattern}"))
    sources = paths.as_sources([match.rstrip("/") for match in found])
    if len(sources) > 1 and "{stem}" not in settings.name:
        text = (
            f'{len(sources)} sources match, so put {{stem}} in the name: "{settings.name}-{{stem}}"'
        )
        raise _Problems(Problem(line_of(export.keys, "name"), text))
    keys = settings.model_dump(by_alias=True, exclude_unset=True)
    for source in sources:
        filled = _filled(keys, paths.stem(pattern, source))
        filled["source"] = source + str(settings.source).removeprefix(pattern)
        yield _Export(_validated(filled, Path("/"), export.line), export.keys, export.line)


def _filled(value: Any, stem: str) -> Any:
    return map_leaves(value, str, lambda text: text.replace("{stem}", stem))


def _shared_names(exports: Sequence[_Export]) -> list[Problem]:
    """Letter case does not tell two folders apart on every disk."""
    first: dict[str, _Export] = {}
    problems = []
    for export in exports:
        name = export.settings.name
        if (other := first.setdefault(name.casefold(), export)) is not export:
            where = (
                "another match of its glob" if other.keys is export.keys else f"line {other.line}"
            )
            text = f"duplicate name {name!r}: {where} already has it. Give each export its own"
            problems.append(Problem(line_of(export.keys, "name"), text))
    return problems


def _selected(exports: list[_Export], only: Sequence[str]) -> list[_Export]:
    names = [export.settings.name for export in exports]
    chosen: set[str] = set()
    for wanted in only:
        found = [wanted] if wanted in names else fnmatch.filter(names, wanted)
        if not found:
            text = f"no export is named {wanted!r}. {suggestion(wanted, names)}"
            raise _Problems(Problem(None, text))
        chosen.update(found)
    return [export for export in exports if not only or export.settings.name in chosen]


def _missing_files(export: _Export) -> Iterator[Problem]:
    settings = export.settings
    samples = settings.samples
    named = {
        "source": [_source_path(settings)],
        "samples": samples.values() if isinstance(samples, dict) else [samples],
        "class_names": [settings.class_names],
        "baseline": [settings.baseline] if isinstance(settings.baseline, Location) else [],
        "preprocess": settings.preprocess.locations() if settings.preprocess else [],
    }
    for key, locations in named.items():
        for location in filter(None, locations):
            if storage.is_remote(location) or paths.exists(location) or storage.glob(location):
                continue
            yield Problem(line_of(export.keys, key), f"`{key}`: {_not_found(Path(location))}")
    if (source := _source_path(settings)) and settings.source == source and source.endswith(".py"):
        text = f"`source`: name the builder in that file, as {Path(source).name}:function"
        yield Problem(line_of(export.keys, "source"), text)


def _not_found(path: Path) -> str:
    neighbours = [Path(match).name for match in storage.glob(path.parent / "*")]
    hint = suggestion(path.name, neighbours)
    return f"{path} does not exist. {hint if hint.endswith('?') else 'Check the path'}"
