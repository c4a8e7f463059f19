"""The Beam runner that the options after `--` ask for. Only building a pipeline imports Beam."""

import argparse
import contextlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from export_pipeline.transforms.errors import UsageError, brief

if TYPE_CHECKING:
    import apache_beam as beam

SHARED_DISK = "--shared_disk"
"""Our one addition to Beam's options: every worker sees the launcher's files at the same paths."""

# `DirectRunner` would first try to download Prism.
_LOCAL_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"
_DASK_RUNNER = "apache_beam.runners.dask.dask_runner.DaskRunner"  # Beam has no short name for it.
_LOCAL_NAMES = ("direct", "switchingdirect", "fnapi")
_SECONDS_TO_CANCEL = 30
_SECONDS_BETWEEN_POLLS = 1.0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"Beam's options: {message}.")


class Runner:
    """Where a pipeline will run, and what its workers can reach."""

    def __init__(self, beam_options: Sequence[str] = ()) -> None:
        parser = _Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("--runner", default="DirectRunner")
        parser.add_argument("--direct_running_mode", default="multi_threading")
        parser.add_argument("--direct_num_workers", type=int)
        for name in ("environment_type", "template_location", "dask_npartitions"):
            parser.add_argument(f"--{name}")
        for name in ("dask_client_address", "dask_scheduler_file", "dask_partition_size"):
            parser.add_argument(f"--{name}")
        self._given = parser.parse_known_args(beam_options)[0]
        self.options = beam_options
        self.name: str = self._given.runner.rpartition(".")[2]
        self._family = self.name.lower().removesuffix("runner")

    @property
    def kind(self) -> Literal["local", "dask", "remote"]:
        if self._family in (*_LOCAL_NAMES, "bundlebaseddirect"):
            return "local"
        return "dask" if self._family == "dask" else "remote"

    @property
    def in_process(self) -> bool:
        """Whether the workers are threads of this process."""
        return self.kind == "local" and self._given.direct_running_mode != "multi_processing"

    @property
    def shared_disk(self) -> bool:
        """Whether a local path means the same to every worker."""
        if SHARED_DISK in self.options or self.kind == "local":
            return True
        if self.kind == "dask":  # Without a scheduler, Dask starts workers on this machine.
            return not (self._given.dask_client_address or self._given.dask_scheduler_file)
        default = "LOOPBACK" if self._family == "prism" else ""
        return (self._given.environment_type or default).upper() == "LOOPBACK"

    @property
    def template(self) -> str | None:
        """Where Dataflow is to write the job, in place of running it."""
        return self._given.template_location if self._family == "dataflow" else None

    @property
    def threads(self) -> int:
        """How many elements the local runner works on at once."""
        return self._given.direct_num_workers or max(2, _cores())

    def pipeline(self, threads: int | None = None) -> "beam.Pipeline":
        """An empty pipeline on this runner. `threads` overrides the local runner's number."""
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions

        beams = [option for option in self.options if option != SHARED_DISK]
        try:
            options = PipelineOptions([*beams, *self._additions(threads or self.threads)])
            if self.kind == "local":  # Other runners have options that only their service knows.
                _refuse_unknown(options)
            return beam.Pipeline(options=options)
        except (ValueError, ImportError) as error:
            no_dask = self.kind == "dask" and not importlib.util.find_spec("distributed")
            hint = " In your clone, run: pip install '.[dask]'" if no_dask else ""
            raise UsageError(f"Beam's options: {str(error).rstrip('.')}.{hint}") from error
        except SystemExit:
            raise UsageError("Beam refused its options, for the reason above.") from None

    def run(self, pipeline: "beam.Pipeline") -> None:
        """Runs a pipeline to its end, or until Ctrl-C cancels it."""
        self.outcome(pipeline).result()

    def outcome(
        self, pipeline: "beam.Pipeline", meanwhile: Callable[[], None] = lambda: None
    ) -> Future[None]:
        """Like `run`, but returns how it ended. It calls `meanwhile` about once a second.

        An error here cancels the job: a remote one outlives its launcher, and goes on billing.
        """
        submitted, ended = Future[Any](), Future[None]()

        def follow() -> None:
            submitted.set_result(job := pipeline.run())
            if not self.template:
                job.wait_until_finish()
            if client := getattr(job, "client", None):  # Dask's runner leaves it open.
                client.close()

        try:
            _in_background(follow, ended)
            # Python acts on a signal that reached another thread only once this one wakes.
            while not wait([ended], _SECONDS_BETWEEN_POLLS).done:
                meanwhile()
            return ended
        finally:
            if self.kind != "local" and not ended.done() and (problem := _cancel(submitted, ended)):
                print(
                    f"warning: the job on {self.name} may still be running: {problem}. Cancel it "
                    "in the runner's console.",
                    flush=True,
                    file=sys.stderr,
                )

    def _additions(self, threads: int) -> list[str]:
        if self._family in _LOCAL_NAMES:
            return [
                f"--runner={_LOCAL_RUNNER}",
                f"--direct_running_mode={self._given.direct_running_mode}",
                f"--direct_num_workers={threads}",
            ]
        if self.kind != "dask":
            return []
        # By default, one worker would get the first 128 elements.
        partitioned = self._given.dask_partition_size or self._given.dask_npartitions
        return [f"--runner={_DASK_RUNNER}", *([] if partitioned else ["--dask_partition_size=1"])]


def _in_background(work: Callable[[], None], done: Future[None]) -> None:
    """Not on an executor, whose threads would keep the process from exiting."""

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()


def _cancel(submitted: Future[Any], ended: Future[None]) -> str | None:
    """Returns why it could not. A job that is being submitted is cancelled on arrival."""

    def ask() -> None:
        wait([submitted, ended], return_when="FIRST_COMPLETED")
        if submitted.done():
            submitted.result().cancel()

    _in_background(ask, asked := Future[None]())
    try:
        error = asked.exception(_SECONDS_TO_CANCEL)
    except TimeoutError:
        return f"it did not answer in {_SECONDS_TO_CANCEL} s"
    return brief(error).rstrip(".") if error else None


def _refuse_unknown(options: "beam.options.pipeline_options.PipelineOptions") -> None:
    """Beam drops a misspelt `--runner` with a warning, and would then run everything here."""
    everything = options.get_all_options(retain_unknown_options=True)
    parser = argparse.ArgumentParser(conflict_handler="resolve")
    for group in type(options).__subclasses__():
        group._add_argparse_args(parser)
    if unknown := everything.keys() - {action.dest for action in parser._actions}:
        raise ValueError(f"there is no --{min(unknown)}")


def _cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores or 1, -(-quota // period))
    return cores or 1
