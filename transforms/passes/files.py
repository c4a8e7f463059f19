"""The ops that use files, and the literal paths from which a graph reads."""

import enum
import functools
import glob
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body
from export_pipeline.transforms.graph.flow import Flows, Place
from export_pipeline.transforms.graph.origins import origins
from export_pipeline.transforms.graph.program import Program, Reach
from export_pipeline.transforms.traversal import reachable

# The inputs that name a file to read, by op.
READS = {
    "ReadFile": (0,),
    "InitializeTableFromTextFile": (1,),
    "InitializeTableFromTextFileV2": (1,),
    "GenerateVocabRemapping": (0, 1),
    **dict.fromkeys(("Restore", "RestoreSlice", "RestoreV2", "LoadAndRemapMatrix"), (0,)),
    **dict.fromkeys(("TextLineDataset", "TFRecordDataset", "TFRecordDatasetV2"), (0,)),
    **dict.fromkeys(("FixedLengthRecordDataset", "FixedLengthRecordDatasetV2"), (0,)),
    **dict.fromkeys(("CSVDataset", "CSVDatasetV2", "ExperimentalCSVDataset"), (0,)),
    **dict.fromkeys(("LMDBDataset", "LoadDataset", "MatchingFilesDataset"), (0,)),
    **dict.fromkeys(("ExperimentalLMDBDataset", "ExperimentalMatchingFilesDataset"), (0,)),
    **dict.fromkeys(("SnapshotChunkDataset", "SnapshotDatasetReader"), (0,)),
    **dict.fromkeys(("ListSnapshotChunksDataset", "DTensorRestoreV2"), (0,)),
}
LISTINGS = {"MatchingFiles": (0,)}
SUMMARY_OPS = frozenset(
    {f"Write{kind}Summary" for kind in ("", "Scalar", "Histogram", "Image", "Audio", "Graph")}
    | {"WriteRawProtoSummary", "ImportEvent", "FlushSummaryWriter", "CloseSummaryWriter"}
    | {"CreateSummaryFileWriter", "CreateSummaryDbWriter"}
)
WRITES = {
    **dict.fromkeys(SUMMARY_OPS, ()),
    **dict.fromkeys(("WriteFile", "Save", "SaveSlices", "SaveV2"), (0,)),
    **dict.fromkeys(("DatasetToTFRecord", "ExperimentalDatasetToTFRecord"), (1,)),
    **dict.fromkeys(("SaveDataset", "SaveDatasetV2", "SnapshotDataset", "SnapshotDatasetV2"), (1,)),
    **dict.fromkeys(("CacheDataset", "CacheDatasetV2", "CreateSummaryFileWriter"), (1,)),
    "MergeV2Checkpoints": (0, 1),
}
DEBUG_DUMPS = frozenset(
    {"DebugIdentity", "DebugIdentityV2", "DebugIdentityV3", "DebugNanCount", "DebugNumericSummary"}
)
# These take their paths from a queue, hold a graph of their own, or hand the work to others.
UNCHECKABLE = frozenset(
    {"ReaderRead", "ReaderReadV2", "ReaderReadUpTo", "ReaderReadUpToV2", "DatasetFromGraph"}
    | {"SqlDataset", "ExperimentalSqlDataset", "CreateSummaryDbWriter", "DumpTensor"}
    | {"CalibrationStatisticsSaver", "DistributedSave", "RegisterDataset", "RegisterDatasetV2"}
    | {"RpcClient", "RpcServer", *(f"DataServiceDataset{v}" for v in ("", "V2", "V3", "V4"))}
)
PATH_ATTRIBUTES = {
    "Skipgram": "filename",
    "FixedUnigramCandidateSampler": "vocab_file",
    "ImmutableConst": "memory_region_name",
    "RecordInput": "file_pattern",
}
# Ops that choose among strings, or arrange them, and change none.
_SELECTIONS = frozenset(
    {"Pack", "Unpack", "ConcatV2", "Reshape", "ExpandDims", "Squeeze", "Tile", "Fill", "Slice"}
    | {"StridedSlice", "Gather", "GatherV2", "GatherNd", "Select", "SelectV2", "BroadcastTo"}
    | {"PlaceholderWithDefault", "RandomShuffle", "ReverseV2", "TensorListFromTensor"}
    | {"TensorListGetItem", "TensorListSetItem", "TensorListStack", "ResourceGather"}
)
_JOINS = frozenset({"Add", "AddV2", "StringJoin"})

Known = Callable[[Place], np.ndarray | None]
"""The strings in a function's argument, where they are known."""


class Role(enum.IntEnum):
    """How a literal bears on the path that is read."""

    PATH = 0
    ELEMENT = 1
    """It goes into a dataset that yields the paths, maybe beside other strings."""
    FRAGMENT = 2
    """The path is computed from it while serving."""


class Literal(NamedTuple):
    place: Place
    values: np.ndarray
    role: Role
    body: Body
    reader: NodeDef

    @property
    def paths(self) -> list[str]:
        """The values that name a file or a folder, going by their look."""
        texts = [os.fsdecode(value) for value in self.values.flat if value]
        if self.role is Role.FRAGMENT:
            return [text for text in texts if "/" in text.lstrip("/")]
        return [text for text in texts if self.role is Role.PATH or "/" in text]


def literal_paths(program: Program, within: Reach, known: Known | None = None) -> list[Literal]:
    """Every constant that decides which file some op reads.

    The disk is looked at, to expand patterns, only when `known` is given.
    """
    readers = [(body, node) for body, node in program.nodes(within) if node.op in READS]
    if not readers:
        return []
    search = _Search(program, within, known)
    return [literal for body, node in readers for literal in search.behind(body, node)]


def path_attribute(node: NodeDef) -> str | None:
    """The file that one of the few ops that take it as an attribute reads."""
    name = PATH_ATTRIBUTES.get(node.op)
    return os.fsdecode(ops.attr(node, name).s) if name else None


def writes(body: Body, node: NodeDef) -> bool:
    if node.op == "PrintV2":
        return ops.attr(node, "output_stream").s.startswith(b"file://")
    if node.op in DEBUG_DUMPS:
        return bool(ops.attr(node, "debug_urls").list.s)
    if node.op in ("CacheDataset", "CacheDatasetV2"):  # Without a name, it is in memory.
        name = body.constant(body.input(node, 1))
        return name is None or any(name.flat)
    return node.op in WRITES


def uses_files(body: Body, node: NodeDef) -> bool:
    is_listed = node.op in READS or node.op in LISTINGS or node.op in UNCHECKABLE
    return is_listed or writes(body, node) or bool(path_attribute(node))


class _Search:
    def __init__(self, program: Program, within: Reach, known: Known | None) -> None:
        self._program, self._known = program, known
        self._flows, self._users = Flows(program, within), program.users(within)

    def behind(self, body: Body, reader: NodeDef) -> Iterator[Literal]:
        value = functools.cache(self._value)

        def earlier(step: tuple[Place, Role]) -> list[tuple[Place, Role]]:
            place, role = step
            inputs = self._inputs(place) if value(place) is None else ()
            return [(found, max(role, r)) for p, r in inputs for found in origins(self._flows, p)]

        paths = [Place(body, body.input(reader, position)) for position in READS[reader.op]]
        starts = [(found, Role.PATH) for path in paths for found in origins(self._flows, path)]
        for place, role in reachable(starts, earlier):
            if (values := value(place)) is not None:
                yield Literal(place, values, role, body, reader)

    def _inputs(self, place: Place) -> Iterator[tuple[Place, Role]]:
        body, ref = place
        if (node := body.nodes.get(ref.node)) is None:  # An argument of a dataset's function.
            for caller, runner in self._users[body.name]:
                yield from ((source, Role.ELEMENT) for source in _text_inputs(caller, runner))
        elif node.op not in READS:
            role = Role.PATH if node.op in _SELECTIONS else Role.FRAGMENT
            role = Role.ELEMENT if "Dataset" in node.op or "Iterator" in node.op else role
            yield from ((source, role) for source in _text_inputs(body, node))
            for function in self._program.functions_of(node):
                yield from ((Place(function, result), role) for result in function.returns)

    def _value(self, place: Place, depth: int = 0) -> np.ndarray | None:
        """The strings in a tensor that is a constant, or is put together from constants."""
        body, ref = place
        if (node := body.nodes.get(ref.node)) is None:
            return self._known(place) if self._known else None
        if body.dtype(ref) != tf.string or depth > 20:  # A loop can feed itself.
            return None
        if node.op == "Const":
            return body.constant(ref)
        if node.op not in _JOINS and not (node.op == "MatchingFiles" and self._known):
            return None
        parts = []
        for source in body.inputs(node):
            found = origins(self._flows, Place(body, source))
            is_fixed = len(found) == 1 and found[0].body.dtype(found[0].ref) == tf.string
            if not is_fixed or (part := self._value(found[0], depth + 1)) is None:
                return None
            parts.append(part)
        if node.op == "MatchingFiles":
            return np.array(sorted(f for p in parts[0].flat for f in glob.glob(p)), object)  # noqa: PTH207
        separator = ops.attr(node, "separator").s
        return np.array(np.frompyfunc(lambda *p: separator.join(p), len(parts), 1)(*parts), object)


def _text_inputs(body: Body, node: NodeDef) -> list[Place]:
    holders = (tf.string, tf.variant, tf.resource)
    return [Place(body, ref) for ref in body.inputs(node) if body.dtype(ref) in holders]
