"""Paths as a config writes them: relative to it, with `~`, or as globs."""

import os
import re
from pathlib import Path

from export_pipeline.storage import is_remote
from export_pipeline.storage.listing import WILDCARD
from export_pipeline.storage.locations import loads_from
from export_pipeline.transforms.sources.checkpoint import PART, STATE_FILE

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/+")
_OUTPUTS = ("gs://", "s3://", "file://")
_VARIABLE = re.compile(r"\$\{\w+\}|(?:^|(?<=/))\$[A-Z_]\w*")


def absolute(location: str, base: str | Path) -> str:
    """`location` as seen from the folder `base`. A bucket's URL stays as it is."""
    location = location.removeprefix("file://")
    if is_remote(location):
        scheme, _, rest = location.partition("://")
        return f"{scheme.lower()}://{rest}"
    path = Path(base).absolute() / os.path.expanduser(location)  # noqa: PTH111 (never raises)
    if "\\" in location and not exists(str(path)):
        return absolute(location.replace("\\", "/"), base)
    # `..` after a link leads from where the link points, so it cannot be dropped as mere text.
    if ".." in path.parts:
        last = len(path.parts) - path.parts[::-1].index("..")
        path = Path(os.path.realpath(Path(*path.parts[:last])), *path.parts[last:])
    return str(path)


def output_problem(location: str) -> str | None:
    """Why publishing there would fail, or would make a folder that nobody meant."""
    if variable := _VARIABLE.search(location):
        return f"{variable[0]} is not expanded here. Write the path out"
    if (scheme := _SCHEME.match(location)) and not location.lower().startswith(_OUTPUTS):
        return f"it starts with {scheme[0]}. Give a local path, gs://BUCKET or s3://BUCKET"
    return None


def served_from_problem(location: object) -> str | None:
    """Why a server would refuse this as the start of a base path, or find no weights there."""
    text = location.strip() if isinstance(location, str) else ""
    if variable := _VARIABLE.search(text):
        return f"{variable[0]} is not expanded here. Write the path out"
    if not (text.isprintable() and (text.startswith("/") or is_remote(text))):
        return "give the absolute path or the URL at which the server finds `output`, as /models"
    if not loads_from(text):
        return "TensorFlow reads brackets and backslashes as a pattern. Mount the folder elsewhere"
    return None


def exists(location: str) -> bool:
    """Whether a local file, folder or checkpoint prefix is there."""
    return any(map(os.path.exists, (location, f"{location}.index")))


def is_glob(location: str) -> bool:
    """Whether it has wildcards. Brackets in the name of something that exists are just brackets."""
    if is_remote(location):
        return bool(WILDCARD.search(location))
    path = Path(location)
    return any(
        WILDCARD.search(part.name) and not exists(str(part)) for part in (path, *path.parents)
    )


def as_sources(found: list[str]) -> list[str]:
    """Matches of a glob, with the files of each checkpoint replaced by its prefix."""
    prefixes = {path.removesuffix(".index") for path in found if path.endswith(".index")}
    state_files = {f"{prefix.rpartition('/')[0]}/{STATE_FILE}" for prefix in prefixes}
    others = {path for path in found if PART.sub(r"\1", path) not in prefixes}
    return sorted(prefixes | (others - state_files))


def stem(pattern: str, match: str) -> str:
    """The part of `match` that the last wildcard stands in, without a model file's suffix."""
    wanted, parts = pattern.rstrip("/").split("/"), match.rstrip("/").split("/")
    wild = (n for n, part in enumerate(reversed(wanted), 1) if WILDCARD.search(part))
    from_end = next(wild, 1) if is_glob(pattern) else 1
    name = parts[-min(from_end, len(parts))]
    if from_end == 1 and is_remote(match):
        return re.sub(r"\.(keras|h5|hdf5|py|pb|pbtxt|zip|tgz|tar(\.(gz|bz2|xz))?)$", "", name)
    return Path(name).stem.removesuffix(".tar") if from_end == 1 and Path(match).is_file() else name
