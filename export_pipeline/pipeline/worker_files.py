"""Brings a job's files to the machine that runs a stage, and hands on what the stage made."""

import contextlib
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from export_pipeline import storage
from export_pipeline.config.fields import FunctionName
from export_pipeline.plan.inputs import Stamp, stamp
from export_pipeline.plan.job import Job
from export_pipeline.plan.result import Result
from export_pipeline.stages.work import Work
from export_pipeline.storage.parallel import in_parallel
from export_pipeline.transforms import temporary
from export_pipeline.transforms.traversal import map_leaves

UPLOADED = "uploaded"
"""The folder, in staging and on workers, under which the launcher's files keep their paths."""

_MADE = "made"
_FETCHED = "fetched"


def job_folder(job: Job) -> str:
    return storage.join(job.staging, f".job-{job.id}")


@contextlib.contextmanager
def worker_files(job: Job) -> Iterator["WorkerFiles"]:
    """With staging on a disk, stages work in place. With a bucket, each works on a local copy."""
    temporary.use_plain_name()
    if storage.is_remote(job.staging):
        with tempfile.TemporaryDirectory(prefix="export-pipeline-") as folder:
            yield WorkerFiles(job, Path(folder))
    else:
        yield WorkerFiles(job, Path(job_folder(job)))


class WorkerFiles:
    """A job's files on this machine, for one stage."""

    def __init__(self, job: Job, root: Path) -> None:
        self._job, self._root = job, root
        self._fetched = dict(job.fetched)
        self._before: dict[Path, Stamp] = {}

    def work(self, *, with_code: bool) -> Work:
        """The job's work, with the inputs that planning chose and every path local."""
        assert self._job.inputs
        self._download(self._job.staged)
        self._before = self._files_made()
        self._download_uploads(with_code=with_code)
        work = _moved(self._job.work, lambda path: self._root / path)
        settings = self._job.inputs.settings_here(self._local)
        return replace(work, settings=settings).with_labelled_samples().with_image_samples()

    def result(self) -> Path:
        """The folder to publish, and nothing else."""
        result = self._job.work.result
        assert result
        self._download([name for name in self._job.staged if Path(name).is_relative_to(result)])
        return self._root / result

    def new_folder(self, stage: str) -> Path:
        """Each attempt has its own, as a runner may make two at once."""
        folder = self._root / _MADE / f"{stage}-{uuid.uuid4().hex[:8]}"
        folder.mkdir(parents=True)
        return folder

    def import_path(self) -> list[str]:
        """Where a builder that is named as `package.module:function` may lie."""
        builder = self._job.settings.source
        if not isinstance(builder, FunctionName) or builder.is_file:
            return []
        if uploaded := self._job.uploaded:
            return [str(self._copy_of(folder)) for folder in uploaded.import_path]
        return list(self._job.run_options.import_path)

    def origin(self, text: object) -> str:
        """A path or a message, with the user's own locations in place of our copies of them."""
        told = str(text).replace(f"{self._root / UPLOADED}/", "/")
        for location, copy in self._fetched.items():
            told = told.replace(f"{(self._root / copy).parent}/", f"{location.rpartition('/')[0]}/")
        return told

    def with_user_paths(self, job: Job) -> Job:
        """The job with all that it will show, or publish, in terms of the user's locations."""
        if not (job.uploaded or self._fetched):
            return job
        notes = map_leaves(job.work.notes, str, self.origin)
        work = replace(job.work, notes=notes, warnings=tuple(map(self.origin, job.work.warnings)))
        shown = job.result and map_leaves(job.result.to_json(figures=True), str, self.origin)
        return replace(job, work=work, result=shown and Result.from_json(shown))

    def upload_outputs(self, work: Work) -> Job:
        """The job after a stage that returned `work`, with its files where workers find them."""
        staged = self._job.staged
        if storage.is_remote(self._job.staging):
            files = self._files_made()
            in_parallel(self._upload, [f for f in files if files[f] != self._before.get(f)])
            staged = tuple(str(file.relative_to(self._root)) for file in files)
        work = replace(_moved(work, self._portable), settings=self._job.settings)
        return replace(self._job, work=work, staged=staged, fetched=self._fetched)

    def _portable(self, path: Path) -> Path:
        return path.relative_to(self._root) if path.is_relative_to(self._root) else path

    def _local(self, location: str) -> str:
        if not storage.is_remote(location):
            return str(self._copy_of(location)) if self._job.uploaded else location
        known = self._fetched.get(location)
        # A copy that is fetched again must lie where earlier stages saw it.
        folder = Path(*Path(known).parts[:2]) if known else Path(_FETCHED, uuid.uuid4().hex[:8])
        if not (self._root / folder).exists():
            self._fetched[location] = str(self._portable(self._fetch(location, folder)))
        return str(self._root / self._fetched[location])

    def _fetch(self, location: str, folder: Path) -> Path:
        source = self._job.settings.source
        if isinstance(source, FunctionName) and location == source.module:
            home, _, name = location.rpartition("/")
            return storage.fetch(f"{home}/*.py", self._root / folder).with_name(name)
        assert self._job.inputs
        return self._job.inputs.fetch(location, self._root / folder)

    def _copy_of(self, path: str) -> Path:
        return self._root / UPLOADED / path.lstrip("/")

    def _download_uploads(self, *, with_code: bool) -> None:
        if not (uploaded := self._job.uploaded):
            return
        if with_code and uploaded.code:
            with zipfile.ZipFile(storage.fetch(uploaded.code, self._root / "code")) as archive:
                archive.extractall(self._root / UPLOADED)
        in_parallel(
            lambda path: self._bring(f"{self._job.staging}/{UPLOADED}{path}", self._copy_of(path)),
            uploaded.files,
        )

    def _download(self, names: Sequence[str]) -> None:
        """By name, so that a file that has gone is an error and not a smaller model."""
        home = job_folder(self._job)
        in_parallel(lambda name: self._bring(storage.join(home, name), self._root / name), names)

    def _bring(self, location: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.fetch(location, self._root / "incoming", [storage.path_at(location)]).replace(path)

    def _upload(self, file: Path) -> None:
        storage.upload(file, storage.join(job_folder(self._job), str(self._portable(file))))

    def _files_made(self) -> dict[Path, Stamp]:
        return {file: stamp(file) for file in (self._root / _MADE).rglob("*") if file.is_file()}


def _moved(work: Work, move: Callable[[Path], Path]) -> Work:
    paths: dict[str, Any] = {n: move(v) for n, v in vars(work).items() if isinstance(v, Path)}
    return replace(work, **paths)
