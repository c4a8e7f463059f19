"""Finished analyses, kept in the output folder under a key of all that decides them.

OUTPUT/.analyses/KEY/ID/           a tf.Transform output, never changed once it is named
OUTPUT/.analyses/KEY/record.json   the newest ID, its files, and the code that it came from
"""

import hashlib
import importlib.metadata
import json
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import export_pipeline
from export_pipeline import storage
from export_pipeline.config.fields import FunctionName
from export_pipeline.config.settings import Preprocess

FOLDER = ".analyses"
_RECORD = "record.json"
_LIBRARIES = ("apache-beam", "numpy", "tensorflow", "tensorflow-transform", "tfx-bsl")


class CachedAnalysis:
    """The place of one function's analysis of one data set, whether or not it has been made."""

    def __init__(self, output: str, preprocess: Preprocess, import_path: Sequence[str]) -> None:
        self._decisive = _decisive(preprocess, import_path)
        self._home = storage.join(output, FOLDER, _digest(self._decisive))

    def find(self) -> str | None:
        """The tf.Transform output, if it is whole and none of its code has changed."""
        try:
            record = json.loads(storage.read_bytes(storage.join(self._home, _RECORD)))
            location = storage.join(self._home, record["id"])
            same_code = _checksums(record["code"]) == record["code"]
            return (
                location if same_code and storage.content_ids(location) == record["files"] else None
            )
        except (storage.Missing, ValueError, KeyError, TypeError):
            return None

    def origin(self) -> str:
        """Stands for the code and data of the kept analysis, whatever the place or libraries."""
        record = json.loads(storage.read_bytes(storage.join(self._home, _RECORD)))
        known = self._decisive
        own_file = known["code"].values() if known["function"].is_file else []
        modules = sorted({*own_file, *record["code"].values()})
        return _digest([known["function"].function, modules, known["data"], known["schema"]])

    def keep(self, transform: Path, files_read: Iterable[str]) -> str:
        """Stores a finished analysis. The record goes last, so a crash leaves none half made."""
        name = uuid.uuid4().hex[:12]
        location = storage.join(self._home, name)
        storage.upload(transform, location)
        record = {
            "id": name,
            "code": _checksums(files_read),
            "files": storage.content_ids(location),
        }
        storage.write_bytes(storage.join(self._home, _RECORD), json.dumps(record).encode())
        return location


def _checksums(files: Iterable[str]) -> dict[str, str]:
    return {file: storage.checksum(file) for file in files}


def _decisive(preprocess: Preprocess, import_path: Sequence[str]) -> dict[str, Any]:
    function, schema = FunctionName(preprocess.fn or ""), preprocess.schema_
    return {
        "function": function,
        # What a module's name means depends on where it is looked for.
        "code": storage.content_ids(function.module)
        if function.is_file
        else [str(Path.cwd()), *import_path],
        "data": storage.content_ids(preprocess.data or ""),
        "schema": storage.content_ids(schema) if isinstance(schema, str) else schema,
        "libraries": [export_pipeline.__version__, *map(importlib.metadata.version, _LIBRARIES)],
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
