"""The element of the pipeline: a small record of one export, holding paths and never a model."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, Unpack

from export_pipeline.config.settings import Settings
from export_pipeline.isolation import debugging
from export_pipeline.isolation.caller import live_modules
from export_pipeline.plan.identity import Identity
from export_pipeline.plan.inputs import Inputs
from export_pipeline.plan.result import Result, Status
from export_pipeline.stages.work import Notes, RefusedWithNotes, Work
from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.redaction import Redaction, texts_in
from export_pipeline.versions import Version, VersionStore


@dataclass(frozen=True)
class RunOptions:
    """What the user asked of a whole run."""

    force: bool = False
    dry_run: bool = False
    report: Path | None = None
    """The page about the results. With one, the figures that it plots are gathered."""
    import_path: tuple[str, ...] = ()
    """Further folders in which to look for `package.module:function`."""
    check: bool = False
    """Does everything but publish."""
    callers_files: tuple[str, ...] = field(default_factory=lambda: tuple(live_modules()))
    """The launcher's script and its modules that hold models, which no builder may run again."""

    @property
    def changes_store(self) -> bool:
        return not (self.dry_run or self.check)


@dataclass(frozen=True)
class UploadedFiles:
    """The launcher's files that were put in staging, for workers that do not share its disk."""

    files: tuple[str, ...]
    code: str | None = None
    """The archive of the builder and the modules that it may import."""
    import_path: tuple[str, ...] = ()


@dataclass(frozen=True)
class Job:
    """One export on its way. Once it has a `result`, the remaining stages pass it on."""

    id: str
    """Fixed when it is planned, so that however often it is retried, it publishes once."""
    model_dir: str
    run_options: RunOptions
    work: Work
    """Its settings name the user's own locations. Relative paths start at the job's folder."""

    identity: Identity = field(default_factory=lambda: Identity({}))
    inputs: Inputs | None = None
    """The exact files that planning chose and hashed."""
    glance: str = ""
    """For a large model, a key over a few parts of its files. An equal one proves nothing."""
    reason: str = ""
    expected_bytes: int = 0
    """The size of the model, as far as is known before tracing."""

    staging: str = ""
    """The folder or bucket prefix, reachable by every worker, in which this job has a folder."""
    runs_elsewhere: bool = False
    """Whether its stages may run in other processes than the launcher."""
    uploaded: UploadedFiles | None = None
    fetched: dict[str, str] = field(default_factory=dict)
    """The local stand-in for each location in a bucket."""
    staged: tuple[str, ...] = ()
    """The files that stages have uploaded, when staging is in a bucket."""

    seconds: float = 0.0
    result: Result | None = None

    @property
    def settings(self) -> Settings:
        return self.work.settings

    @property
    def redaction(self) -> Redaction:
        """What the manifest and the report leave out."""
        settings = self.settings
        reads_rows = settings.samples or settings.preprocess
        return Redaction(
            secrets=list(texts_in(settings.args)),
            locations=[self.model_dir, *settings.locations()],
            has_rows=bool(reads_rows or any(step.finetune for step in settings.weights)),
        )

    @property
    def outcome(self) -> Result:
        """The result of a job that has ended."""
        assert self.result
        return self.result

    def ending(self, status: Status, version: Version | None = None, **given: Any) -> Self:
        """Returns a copy that has its result, with the notes that were gathered so far."""
        notes: dict[str, Any] = dict(self.work.notes)
        manifest = version.manifest if version else None
        if manifest:
            # The manifest has less of what a job that published it knows.
            own = {n: notes[n] for n in notes if status == "published" or n in UNPUBLISHED_NOTES}
            notes = manifest.notes | {"plan": manifest.plan, "gate": manifest.gate} | own
        # A version that stands keeps the notes that it was published with.
        metadata = (manifest or self.settings).metadata
        notes |= {"metadata": metadata} if metadata else {}
        result = Result(
            name=self.settings.name,
            status=status,
            version=version.number if version else None,
            path=version.path if version else None,
            source_bytes=notes.get("source_bytes"),
            bytes=version.bytes if version else None,
            cause="error" if status == "failed" else None,
            reason=self.reason,
            warnings=self.work.warnings + self.work.sample_warnings,
            seconds=round(self.seconds, 3),
            notes={name: notes[name] for name in notes if name not in _NOT_FOR_RESULTS},
        )
        return replace(self, result=replace(result, **given))

    def failing(self, error: BaseException) -> Self:
        """Returns a copy that has failed. A refusal keeps the gate's figures."""
        work = self.work.with_quotes(getattr(error, "quotes", ()))
        if not isinstance(error, Refused):
            return replace(self, work=work).ending("failed", error=debugging.explain(error))
        if isinstance(error, RefusedWithNotes):
            work = work.with_notes(*error.warnings, **error.notes)
        return replace(self, work=work).ending("failed", error=str(error), cause="refused")

    def pruned(self, store: VersionStore) -> Self:
        """Applies `keep_versions` once the job has ended. Its version stands whatever happens."""
        result, keep = self.result, self.settings.keep_versions
        try:
            if result and result.status != "held" and keep and self.run_options.changes_store:
                store.prune(keep, spare=result.version)
        except ExportError as error:
            warning = f"old versions were not pruned: {error}"
            return replace(self, result=self.outcome.with_warning(warning))
        return self

    def with_notes(self, *warnings: str, **sections: Unpack[Notes]) -> Self:
        return replace(self, work=self.work.with_notes(*warnings, **sections))


UNPUBLISHED_NOTES = ("figures", "slices", "quotes")
_NOT_FOR_RESULTS = (
    "export_id",
    "inputs",
    "glance",
    "files",
    "files_read",
    "source_bytes",
    "warnings",
)
