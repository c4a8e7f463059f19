"""Runs calls on one model. Each list of calls starts from the state that the model was saved in."""

import collections
import functools
import gc
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

import tensorflow as tf

from export_pipeline.transforms.passes import files
from export_pipeline.transforms.passes.xla import ops_for_xla
from export_pipeline.transforms.progress import Progress
from export_pipeline.transforms.runtime import effects, patches
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.loaders import (
    CppModel,
    LoadedModel,
    LoaderError,
    PythonModel,
)
from export_pipeline.transforms.runtime.timing import QUICK, THOROUGH, Timing, repeat
from export_pipeline.transforms.savedmodel.endpoints import Arrays
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.spool import Spool

Loader = Literal["cpp", "python"]
LOADER_NAMES: dict[Loader, str] = {"cpp": "the C++ loader", "python": "the Python loader"}

Outcome = Arrays | LoaderError
"""The answer to a call, or why there is none."""

LOOP_SECONDS = 15.0
_WORTH_COLLECTING = 32 << 20


class ModelRunner:
    """Make one with `source` or `result`. It holds at most one loaded copy, until `unload`."""

    def __init__(self, folder: Path, role: str, signatures: Mapping[str, str] | None) -> None:
        self.model = SavedModel(folder)
        self.signatures = dict(signatures or {name: name for name in self.model.signatures})
        """The names that calls use, mapped to the model's own."""
        self._role, self._config = role, None
        self.xla = True
        self._scratch = tempfile.TemporaryDirectory(prefix="gate-")
        self._folder = self.model.folder
        self._is_random = patches.fix_randomness(self.model)
        self._loaded: LoadedModel | None = None
        self._loader: Loader = "cpp"
        self._load_errors: dict[Loader, LoaderError] = {}
        self._used = False
        self.readable: set[str] = set()
        """The files that the samples name, which the model may read."""
        self._seconds: dict[object, list[float]] = collections.defaultdict(list)

    @classmethod
    def source(cls, folder: Path, signatures: Mapping[str, str] | None = None) -> Self:
        """A model to take the right answers from, helped to load wherever it was written."""
        self = cls(folder, "source", signatures)
        self._use_patches(patches.make_loadable(self.model, self.signatures.values()))
        return self

    @classmethod
    def result(cls, folder: Path, soft_placement: bool = False, xla: bool = True) -> Self:
        """A model that must load as it is. Without `xla`, it compiles only if its ops need that."""
        self = cls(folder, "result", None)
        self.xla = xla or bool(ops_for_xla(self.model))
        self._config = session_config(soft_placement)
        self._use_patches(edited=False)
        return self

    @property
    def is_patched(self) -> bool:
        return self._folder != self.model.folder

    @functools.cached_property
    def remembers(self) -> bool:
        """Whether one call can change the answer to the next."""
        return self._is_random or effects.changes_state(self.model)

    @functools.cached_property
    def uses_files(self) -> bool:
        """Whether a call may read or write a file."""
        return any(files.uses_files(*one) for one in self.model.program.nodes(self.model.reach()))

    def harmless(self, calls: Sequence[Call]) -> list[Call]:
        """Those with which the unconfined model would write nothing, and read only its assets."""
        if not self.uses_files:
            return list(calls)
        writing = {
            name
            for name, own in self.signatures.items()
            if any(files.writes(*one) for one in self.model.program.nodes(self.model.reach(own)))
        }
        calls = [call for call in calls if call.signature not in writing]
        outcomes = self.answer([Call(call.signature, call.inputs) for call in calls])
        return [calls[position] for position in answered(outcomes)]

    @property
    def probes(self) -> list[Callable[[Call], Outcome]]:
        """Ways to try out made-up inputs: in the C++ loader, and failing that in Python's."""
        return [self._attempt_briefly, functools.partial(self.attempt, loader="python")]

    def answer(self, calls: Sequence[Call], loader: Loader = "cpp") -> Sequence[Outcome]:
        """Makes the calls in order. If the model does not load, that is the outcome of each."""
        return Spool(self.answers(calls, loader))

    def answers(self, calls: Sequence[Call], loader: Loader = "cpp") -> Iterator[Outcome]:
        """Like `answer`, but each call is made when its outcome is asked for."""
        named = _files_named(calls) - self.readable if self.uses_files else set()
        self.readable |= named
        if named or (self._used and self.remembers):
            self.unload()
        if error := self.load_error(loader):
            yield from [error] * len(calls)
            return
        progress = Progress(f"running the {self._role} in {LOADER_NAMES[loader]}", len(calls))
        for call in calls:
            is_odd = call.shift and loader == "cpp"
            outcome = self._attempt_briefly(call) if is_odd else self.attempt(call, loader)
            progress.advance()
            yield outcome

    def attempt(self, call: Call, loader: Loader = "cpp") -> Outcome:
        """Makes one call, in whatever state the model is. Raises only if it does not load."""
        loaded = self.load(loader)
        self._used, start = True, time.perf_counter()
        try:
            answer = loaded.run(self.signatures[call.signature], call.inputs)
        except LoaderError as error:
            return error
        self._seconds[loader, call.form].append(time.perf_counter() - start)
        return answer

    def timing(self, call: Call, thoroughly: bool = False) -> Timing | None:
        """The C++ loader's time for a call of this form. Calls since its load count too."""
        loaded, times = self.load("cpp"), self._seconds["cpp", call.form]
        run = functools.partial(loaded.run, self.signatures[call.signature], call.inputs)
        self._used = True
        try:
            if not times:
                run()
            return Timing.of(repeat(run, THOROUGH if thoroughly else QUICK, times[1:]))
        except LoaderError:
            return None

    def work(self, signature: str) -> dict[tuple[str, str], object]:
        """The ops that a request runs. Where two models' are equal, so is their speed."""
        reach = self.model.reach(self.signatures[signature])
        return {
            (body.name, node.name): (
                node.op,
                body.inputs(node),
                {key: value for key, value in node.attr.items() if not key.startswith("_")},
            )
            for body, node in self.model.program.nodes(reach)
        }

    def load(self, loader: Loader) -> LoadedModel:
        if not self._loaded or loader != self._loader:
            self.unload()
            if loader == "cpp":
                self._loaded = CppModel(self._folder, self._config, self.readable, xla=self.xla)
            else:
                self._loaded = PythonModel(self._folder, self.readable)
            self._loader = loader
        return self._loaded

    def load_error(self, loader: Loader) -> LoaderError | None:
        """Loads the model, or says why that fails. A failure is not tried again."""
        if loader not in self._load_errors:
            try:
                self.load(loader)
            except LoaderError as error:
                as_named = str(error).replace(str(self._folder), str(self.model.folder))
                self._load_errors[loader] = LoaderError(as_named)
        return self._load_errors.get(loader)

    def unload(self) -> None:
        if self._loaded:
            self._loaded.close()
            # Python's objects hold each other, and a collection takes longer than a small export.
            if self._loader == "python" and self._weight_bytes() > _WORTH_COLLECTING:
                gc.collect()
        self._loaded, self._used = None, False
        self._seconds.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unload()
        self._scratch.cleanup()

    def _attempt_briefly(self, call: Call) -> Outcome:
        """A made-up input, such as a step of zero, may never let a loop end."""
        loaded = self.load("cpp")
        assert isinstance(loaded, CppModel)
        loaded.timeout = LOOP_SECONDS if self._has_loops else None
        try:
            return self.attempt(call)
        finally:
            loaded.timeout = None

    @functools.cached_property
    def _has_loops(self) -> bool:
        return effects.has_loops(self.model)

    def _use_patches(self, edited: bool) -> None:
        if edited or self._is_random:
            self._folder = Path(self._scratch.name)
            patches.write_patched(self.model, self._folder)

    def _weight_bytes(self) -> int:
        files = [self.model.file, *self.model.folder.glob("variables/*")]
        return sum(file.stat().st_size for file in files)


def _files_named(calls: Sequence[Call]) -> set[str]:
    texts = (a for call in calls if call.origin for a in call.inputs.values() if a.dtype == object)
    return {os.fsdecode(text) for array in texts for text in filter(os.path.isfile, array.flat)}


def answered(outcomes: Sequence[Outcome]) -> list[int]:
    """The positions of the outcomes that are answers."""
    return [n for n, outcome in enumerate(outcomes) if not isinstance(outcome, LoaderError)]


def first_error(outcomes: Sequence[Outcome]) -> LoaderError | None:
    return next((outcome for outcome in outcomes if isinstance(outcome, LoaderError)), None)


def session_config(soft_placement: bool) -> tf.compat.v1.ConfigProto | None:
    """Soft placement lets a model that was placed for another machine be checked on this one."""
    return tf.compat.v1.ConfigProto(allow_soft_placement=True) if soft_placement else None
