"""Finished analyses, kept in the output folder under a key of all that decides them.

OUTPUT/.analyses/KEY/ID/           a tf.Transform output, never changed once it is named
OUTPUT/.analyses/KEY/record.json   the newest ID, its files, and what its function read
"""

import importlib.metadata
import json
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import export_pipeline
from export_pipeline import storage
from export_pipeline.config.fields import FunctionName
from export_pipeline.config.settings import Preprocess
from export_pipeline.reads.record import ABSENT, Read, digests, first_changed
from export_pipeline.transforms.errors import rewritten
from export_pipeline.transforms.hashing import json_digest

FOLDER = ".analyses"
_RECORD = "record.json"
_FIRST_COUNTED = (None, "open", "constant")
_LIBRARIES = ("apache-beam", "numpy", "tensorflow", "tensorflow-transform", "tfx-bsl")


class CachedAnalysis:
    """The place of one function's analysis of one data set, whether or not it has been made."""

    def __init__(
        self,
        output: str,
        preprocess: Preprocess,
        import_path: Sequence[str],
        encoding: str | None = None,
        live_types: Mapping[str, str] | None = None,
    ) -> None:
        self.output, self.preprocess, self.encoding = output, preprocess, encoding
        self.import_path = import_path
        self.live_types = dict(live_types or {})
        """Of the live version's raw features. They decide only where the data leaves a choice."""
        data = storage.files_at(preprocess.data or "")
        self.data_files = [str(file) for file in data]
        """Those that the key counts. A shard that appears later is left for the next run."""
        self._decisive = self._decisive_now(data)
        self._home = storage.join(output, FOLDER, json_digest(self._decisive)[:32])

    def find(self) -> str | None:
        """The tf.Transform output, if it is whole and nothing that it came from has changed."""
        try:
            record = self._record()
            location = storage.join(self._home, record["id"])
            if first_changed(record["reads"], self._decisive["function"], self.import_path):
                return None
            agrees = all(self.live_types.get(n, t) == t for n, t in record.get("types", {}).items())
            if not agrees and record["live_types"] != self.live_types:
                return None
            return location if storage.content_ids(location) == record["files"] else None
        except (storage.Missing, ValueError, KeyError, TypeError):
            return None

    def origin(self) -> tuple[str, ...]:
        """Stands for the code and data of the kept analysis, whatever the place or libraries.

        The first digest is the one that the first release's holds have. All else follows it.
        """
        reads, known = self._record()["reads"], self._decisive
        files = [r for r in reads if r.get("kind") in _FIRST_COUNTED and r["sha256"] != ABSENT]
        own_file = known["code"].values() if known["function"].is_file else []
        contents = sorted({*own_file, *(read["sha256"] for read in files)})
        first = json_digest([known["function"].function, contents, known["data"], known["schema"]])
        rest = digests([read for read in reads if read["sha256"] not in contents])[1]
        return (first[:32], *filter(None, [rest, known.get("encoding")]))

    def keep(self, transform: Path, reads: Sequence[Read], types: Mapping[str, str]) -> str:
        """Stores a finished analysis. The record goes last, so a crash leaves none half made."""
        now = self._decisive_now([storage.path_at(file) for file in self.data_files])
        for part, what in (("code", "fn"), ("data", "data"), ("schema", "schema")):
            if now[part] != self._decisive[part]:
                raise rewritten(f"`preprocess.{what}`")
        name = uuid.uuid4().hex[:12]
        location = storage.join(self._home, name)
        storage.upload(transform, location)
        record = {
            "id": name,
            "reads": reads,
            "files": storage.content_ids(location),
            "types": types,
            "live_types": self.live_types,
        }
        storage.write_bytes(storage.join(self._home, _RECORD), json.dumps(record).encode())
        return location

    def _record(self) -> dict[str, Any]:
        record = json.loads(storage.read_bytes(storage.join(self._home, _RECORD)))
        if "code" in record:  # As the first release wrote it.
            record["reads"] = [Read(path=file, sha256=sha) for file, sha in record["code"].items()]
        return record

    def _decisive_now(self, data: list[Path]) -> dict[str, Any]:
        function, schema = FunctionName(self.preprocess.fn or ""), self.preprocess.schema_
        # What a module's name means depends on where it is looked for.
        places = [str(Path.cwd()), *self.import_path]
        libraries = map(importlib.metadata.version, _LIBRARIES)
        return {
            "function": function,
            "code": storage.content_ids(function.module) if function.is_file else places,
            "data": storage.content_ids(self.preprocess.data or "", data),
            "schema": storage.content_ids(schema) if isinstance(schema, str) else schema,
            "libraries": [export_pipeline.__version__, *libraries],
            **({"encoding": self.encoding} if self.encoding else {}),
        }
