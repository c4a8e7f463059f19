"""Watches tensors while the float32 model answers the samples, one request at a time."""

import collections
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.builder import NodeBuilder
from export_pipeline.transforms.graph.inline import inline
from export_pipeline.transforms.graph.program import PLAIN_CALLS
from export_pipeline.transforms.precision.apply import apply_plan
from export_pipeline.transforms.precision.int8.plan import Site
from export_pipeline.transforms.precision.planner import PrecisionPlanner
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import LoaderError
from export_pipeline.transforms.runtime.runner import ModelRunner
from export_pipeline.transforms.savedmodel.draft import Draft

_MARK = "_watched"
_KEPT_VALUES, _KEPT_ROWS = 2**19, (512, 2048)


@dataclass(frozen=True, eq=False)
class Seen:
    """One tensor, as rows of channels: a row is a token, or a pixel."""

    rows: int
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    sample: np.ndarray
    """Some rows, drawn evenly from all."""
    halves: tuple["Seen", ...] = ()
    """The same for every other request, and for the rest."""

    @classmethod
    def joined(cls, halves: Sequence["Seen"]) -> "Seen":
        rows = [half.rows for half in halves]
        return cls(
            sum(rows),
            np.min([half.low for half in halves], axis=0),
            np.max([half.high for half in halves], axis=0),
            np.average([half.mean for half in halves], 0, rows).astype(np.float32),
            np.concatenate([half.sample for half in halves]),
            tuple(halves),
        )


def watch(
    planner: PrecisionPlanner, channels: Mapping[Site, int], calls: Sequence[Call], scratch: Path
) -> dict[Site, Seen]:
    """Uses up the planner's draft. A tensor in a loop or a branch is not seen.

    The graph itself reduces each tensor, so memory grows with neither the rows nor the batch.
    """
    draft, plan, sites = planner.draft, planner.plan("float32"), list(channels)
    kept = [int(np.clip(_KEPT_VALUES // channels[site], *_KEPT_ROWS)) for site in sites]
    for number, (function, ref) in enumerate(sites):
        body = draft.program.functions.get(function, draft.top)
        mark = body.add("Identity", "watched", [ref], T=tf.float32)
        body.nodes[mark.node].attr[_MARK].i = number
    _inline_all(draft)
    marks = [node for node in draft.top.nodes.values() if _MARK in node.attr]
    for name, signature in draft.model.signatures.items():
        reached = draft.model.reach(name).top
        for copy, node in enumerate(marks):
            number, x = node.attr[_MARK].i, draft.top.input(node, 0)
            if x.node in reached:
                summary = _summary(
                    draft.top, x, channels[sites[number]], -(-kept[number] // len(calls))
                )
                output = signature.outputs[f"{_MARK} {number} {copy}"]
                output.name, output.dtype = str(summary), tf.float32.as_datatype_enum
    apply_plan(draft, plan, scratch)
    watchers = [(_Watcher(most // 2), _Watcher(most // 2)) for most in kept]
    for number, half, table in _summaries(scratch, calls):
        watchers[number][half].add(table)
    shutil.rmtree(scratch)
    halves = ([half.seen() for half in pair if half.rows] for pair in watchers)
    return {site: Seen.joined(seen) for site, seen in zip(sites, halves, strict=True) if seen}


def _inline_all(draft: Draft) -> None:
    """Only a tensor of the top graph can be fetched. Python's loader could not follow."""
    program, top = draft.program, draft.top
    while calls := [n for n in draft.model.reach().top if top.nodes[n].op in PLAIN_CALLS]:
        for name in sorted(calls):
            inline(*program.calls(top, top.nodes[name]))
    draft.objects = None
    draft.model.meta_graph.ClearField("object_graph_def")


def _summary(top: Body, x: Ref, channels: int, count: int) -> Ref:
    """A table: the least, the greatest, the sum, the number of rows, and up to `count` rows."""
    nodes, floats, wide = NodeBuilder(top, f"{x.node}/watch"), {"T": tf.float32}, tf.int64
    rows = nodes.reshape(x, [-1, channels], tf.float32)
    parts = [
        nodes.op(op, rows, 0, keep_dims=True, Tidx=wide, **floats) for op in ("Min", "Max", "Sum")
    ]
    size = nodes.op("Size", rows, out_type=wide, **floats)
    size = nodes.op("FloorDiv", size, channels, T=wide)
    number = nodes.op("Cast", size, SrcT=wide, DstT=tf.float32)
    parts.append(nodes.op("Fill", [1, channels], number, index_type=wide, **floats))
    order = nodes.op("RandomShuffle", nodes.op("Range", 0, size, 1, Tidx=wide), seed=1, T=wide)
    chosen = nodes.op("StridedSlice", order, [0], [count], [1], T=wide, Index=wide)
    types = {"Tparams": tf.float32, "Tindices": wide, "Taxis": wide}
    parts.append(nodes.op("GatherV2", rows, chosen, 0, **types))
    return nodes.op("ConcatV2", *parts, 0, N=len(parts), Tidx=wide, **floats)


def _summaries(folder: Path, calls: Sequence[Call]) -> Iterator[tuple[int, int, np.ndarray]]:
    """Each table, after the number of its tensor and the half that its request is in."""
    turns = collections.Counter[str]()
    with ModelRunner.source(folder) as runner:
        for call, answer in zip(calls, runner.answers(calls), strict=True):
            if isinstance(answer, LoaderError):
                raise ExportError(f"Calibration failed on {call.origin}: {answer}")
            turns[call.signature] += 1
            for name in sorted(name for name in answer if name.startswith(_MARK)):
                yield int(name.split()[1]), turns[call.signature] % 2, answer[name]


class _Watcher:
    def __init__(self, most_tables: int) -> None:
        self.rows, self._tables, self._most_tables = 0, 0, most_tables
        self._low, self._high, self._sum = np.array(0.0), np.array(0.0), np.array(0.0)
        self._samples: list[np.ndarray] = []
        self._random = np.random.default_rng(0)

    def add(self, table: np.ndarray) -> None:
        low, high, total, count = table[:4]
        if not count[0]:
            return
        self.rows, self._tables = self.rows + int(count[0]), self._tables + 1
        self._low, self._high = np.minimum(self._low, low), np.maximum(self._high, high)
        self._sum = self._sum + total.astype(np.float64)
        if len(self._samples) < self._most_tables:
            self._samples.append(table[4:])
        elif (place := self._random.integers(self._tables)) < self._most_tables:
            self._samples[place] = table[4:]

    def seen(self) -> Seen:
        low, high, mean = (
            a.astype(np.float32) for a in (self._low, self._high, self._sum / self.rows)
        )
        return Seen(self.rows, low, high, mean, np.concatenate(self._samples))
