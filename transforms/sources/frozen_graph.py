"""A GraphDef whose weights are constants, binary or text, as a source."""

import re
from pathlib import Path
from typing import Self

from export_pipeline.transforms.sources.source import Signatures, Source, first_bytes

_SNIFFED_BYTES = 4096
_BINARY = re.compile(rb"\n[\x80-\xff]{0,4}[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][\w./>-]+\x12[\0-\x7f]\w")
"""The first node: its size, its name, and the start of its op."""
_TEXT = re.compile(
    rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?(\s|#.*\n)*(node|versions|library)\s*:?\s*[{<]"
)


class FrozenGraph(Source):
    kind, title = "frozen_graph", "frozen graph"

    @classmethod
    def recognise(cls, path: Path) -> Self | None:
        start = first_bytes(path, _SNIFFED_BYTES)
        is_graph = _BINARY.match(start) or _TEXT.match(start.replace(b"\0", b""))
        return cls(path, (path,)) if is_graph else None

    def to_saved_model(
        self, folder: Path, signatures: Signatures | None = None, *, guessing: bool = False
    ) -> Path:
        """With `guessing`, every end of the graph is an output. That is only good for a look."""
        from export_pipeline.transforms.sources.graph_def import saved_model_from_graph

        is_binary = bool(_BINARY.match(first_bytes(self.path, _SNIFFED_BYTES)))
        saved_model_from_graph(self.path, is_binary, signatures, folder, guessing=guessing)
        return folder
