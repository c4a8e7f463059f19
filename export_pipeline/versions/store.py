"""The versions of one model."""

import contextlib
import os
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Literal

from export_pipeline.storage import absolute, is_remote, join
from export_pipeline.storage.local import DISK, sync
from export_pipeline.storage.locations import HIGHEST_VERSION, AnyLocation, loads_from
from export_pipeline.storage.parallel import in_parallel
from export_pipeline.transforms.errors import ExportError, Refused, UsageError
from export_pipeline.transforms.sources.saved_model import MODEL_FILES
from export_pipeline.versions import notices, protocol, pruning, rollbacks
from export_pipeline.versions.folders import TAKEN, version_folder
from export_pipeline.versions.ledger import RECORDS, Claim, Hold, short_name
from export_pipeline.versions.manifest import Manifest
from export_pipeline.versions.serving_entries import STABLE, ServingEntries
from export_pipeline.versions.staging import stage_folder, stage_version
from export_pipeline.versions.version import Version, changed_files, read_version
from export_pipeline.versions.workspaces import LocalWorkspaces, without_workspace_paths

Expected = int | Literal["any"] | None
"""The number of the version that must be live; None if there must be none."""


class Overtaken(ExportError):
    """Another version has become live since the checks were made. Nothing was published."""


class VersionStore:
    """A Serving base path, which any number of processes may use at once.

    Nothing is created before the first `publish`, and methods that only look never write.
    """

    def __init__(self, model_dir: AnyLocation) -> None:
        self.model_dir = absolute(model_dir)
        self._base = version_folder(self.model_dir)
        self._ledger = self._base.ledger

    def exists(self) -> bool:
        """Whether there is, or once was, a version here."""
        return bool(protocol.used_numbers(self._base))

    def versions(self) -> list[Version]:
        """Lowest first, damaged ones too, but not those that are on their way in or out."""
        found = in_parallel(self._visible, self._base.numbered())
        return [version for version in found if version]

    def models(self) -> list[Version]:
        """The versions, less the numbered folders and files that never held a model."""
        return [version for version in self.versions() if version.kind]

    def numbers(self) -> set[int]:
        """All that a server takes for a version."""
        return {number for number, _ in self._base.numbered()}

    def newest(self) -> Version | None:
        """The version that a server would load, whatever its state."""
        return next(filter(None, map(self._visible, reversed(self._base.numbered()))), None)

    def live(self) -> Version | None:
        """The version labelled `stable` in `models.config`, else the newest, whatever its state.

        A folder that never held a model has taken no version's place.
        """
        stable = None
        with contextlib.suppress(ExportError):  # Publishing warns of a config that cannot be read.
            stable = ServingEntries.read(self.model_dir).labels.get(STABLE)
        ranked = sorted(self._base.numbered(), key=lambda found: found[0] == stable)
        models = (one for one in map(self._visible, reversed(ranked)) if one and one.kind)
        return next(models, None) or self.newest()

    def check(self, version: Version, *, thorough: bool = False) -> list[str]:
        """All that is wrong with a version's files. Without a manifest, only names are checked.

        Unless `thorough`, a bucket's own checksums spare the download of files that it vouches for.
        """
        claim = self._ledger.claim_on(version.number)
        now = read_version(self._base.backend, version.number, version.path, claim)
        good_tags = {}
        if claim and not thorough:
            good_tags = claim.tags | self._ledger.installed_tags(version.number)
        return [*now.problems, *changed_files(self._base.backend, now, good_tags)]

    def check_number(self, number: int) -> None:
        """Refuses a user's number that is taken."""
        if not 0 <= number <= HIGHEST_VERSION:
            raise ExportError(f"version_number must be from 0 to {HIGHEST_VERSION}, not {number}.")
        if number in protocol.used_numbers(self._base):
            raise protocol.number_taken(self._base, number)

    def refuse_training_format(self) -> None:
        """For a version that is no SavedModel: a server that starts would take it, and fail."""
        found = (self._read(*numbered) for numbered in reversed(self._base.numbered()))
        if served := next((version for version in found if version.kind == "savedmodel"), None):
            raise Refused(
                f"{served.path} is a SavedModel, and a server cannot start on a folder whose "
                "highest version is a Keras file or a checkpoint. Give those a folder of their own."
            )

    def warnings_for(self, version: Version) -> list[str]:
        """What keeps a server from serving a new version."""
        if version.kind != "savedmodel":
            return []
        found = [
            notices.passed_over(self.model_dir, version.number, self.numbers()),
            notices.closed_version(version),
        ]
        if version.restores is not None:
            found.append(notices.labels_left(self.model_dir, version))
        return list(filter(None, found))

    def publish(
        self,
        folder: Path,
        manifest: Manifest,
        export_id: str,
        number: int | None = None,
        *,
        if_live: Expected = "any",
    ) -> Version:
        """Makes `folder` the next version, or version `number`: all of it or nothing.

        Calls with one `export_id` publish once between them, and all return that version. Files
        may be hard-linked, so afterwards they can be deleted but must not be rewritten.
        Raises `Overtaken` if the live version is no longer number `if_live`.
        """
        export, published = short_name(export_id), None
        with without_workspace_paths():
            self.recover()
            if not is_remote(self.model_dir) and not os.path.lexists(self.model_dir):
                published = self._publish_first(folder, manifest, export, number)
            if published is None:
                published = self._publish(folder, manifest, export, number, if_live)
        version = self._read(published, str(published))
        # It may have been pruned already.
        return version if version.manifest else replace(version, manifest=manifest)

    def rollback(self, to: int | None = None) -> Version:
        """Republishes an old version's bytes under a new number, and holds what came after it.

        The default is the last good version before the newest, so that doing it again goes
        further back.
        """
        self.recover()
        versions = self.models()
        if not versions:
            raise no_versions(self.model_dir)
        if to is None:
            target = rollbacks.previous(versions, self._ledger, self.check)
        else:
            target = rollbacks.chosen(versions, to, self.check)
        if target.kind == "training":
            self.refuse_training_format()
        export = short_name(uuid.uuid4().hex)
        with without_workspace_paths(), self._base.workspaces.open(export) as workspace:
            claim = Claim(
                export=export,
                workspace=workspace,
                tags=stage_version(self._base, workspace, target),
                source_key=target.manifest.source_key if target.manifest else None,
                inputs=target.manifest.inputs if target.manifest else None,
                restores=target.origin,
            )
            # Holds first: no crash may leave a rollback that the next export undoes.
            rollbacks.hold_exports(self._base, workspace, versions, target)
            number = protocol.commit(self._base, claim)
        return self._read(number, str(number))

    def is_held(self, version: Version) -> bool:
        """Whether the export that made a version would be held."""
        return bool(version.manifest and self._ledger.hold_on_export(version.manifest))

    def holds(self) -> dict[str, Hold]:
        """Every hold that stands, by name."""
        return {hold.name: hold for hold in self._ledger.holds()}

    def release(self, name: str) -> None:
        """Ends a hold, if it stands."""
        self._ledger.release(name)

    def prune(self, keep: int, dry_run: bool = False, *, spare: int | None = None) -> list[Version]:
        """Removes all but the `keep` highest versions, and returns those removed.

        What `models.config` counts on stays, and the last good version, and `spare`: one just
        published, known as good. If that file cannot be read, nothing is removed.
        """
        if keep < 1:
            raise UsageError(f"at least 1 version must be kept, not {keep}.")
        if not dry_run:
            self.recover()
        versions, removed = self.models(), []
        numbers, tasks = [version.number for version in versions], self._base.workspaces.tasks()
        for version in pruning.expendable(
            versions, keep, spare, lambda found: found.number == spare or not self.check(found)
        ):
            # Read each time, as a promotion may come while large versions are being deleted.
            needed = ServingEntries.read(self.model_dir).needed(numbers)
            if version.number not in needed and not self._in_use(version.number, tasks):
                if not dry_run:
                    protocol.remove(self._base, version.number, version.path.rpartition("/")[2])
                removed.append(version)
        return removed

    def recover(self) -> None:
        """Finishes or clears away what crashed writers left. Live writers' files stay untouched."""
        protocol.recover(self._base)
        if not is_remote(self.model_dir):
            beside, task = self._beside()
            for name in beside.abandoned(task):
                beside.remove(name)

    def _publish(
        self,
        folder: Path,
        manifest: Manifest,
        export: str,
        number: int | None,
        if_live: Expected = "any",
    ) -> int:
        with self._base.workspaces.open(export) as workspace:
            earlier = protocol.finish(self._base, export, workspace)
            if earlier is not None:
                return earlier
            claim = Claim(
                export=export,
                workspace=workspace,
                tags=stage_folder(self._base, workspace, folder, manifest),
                source_key=manifest.source_key,
                inputs=manifest.inputs,
            )

            def precondition() -> None:
                self._require_live(if_live, workspace)
                if not claim.tags.keys() & MODEL_FILES:
                    self.refuse_training_format()

            try:
                return protocol.commit(self._base, claim, number, precondition)
            except Overtaken:
                if (twin := protocol.finish(self._base, export, workspace)) is None:
                    raise
                return twin

    def _require_live(self, expected: Expected, workspace: str) -> None:
        if expected == "any":
            return
        protocol.finish_rivals(self._base, workspace)
        live = self.live()
        if live and live.number != expected:
            raise Overtaken(
                f"Version {live.number} of {self.model_dir} went live while this export was being "
                "checked, so nothing was published. Run again."
            )

    def _publish_first(
        self, folder: Path, manifest: Manifest, export: str, number: int | None
    ) -> int | None:
        """Builds the whole store to one side, so that the base path is never seen empty.

        Returns None if another writer made the folder first.
        """
        beside, task = self._beside()
        with beside.open(task) as workspace:
            nest = join(beside.path(workspace), "store")
            published = VersionStore(nest)._publish(folder, manifest, export, number)
            with DISK.explaining(self.model_dir):
                try:
                    Path(nest).rename(self.model_dir)
                except OSError as error:
                    if error.errno in TAKEN:
                        return None
                    raise
                sync(Path(self.model_dir).parent)
        return published

    def _beside(self) -> tuple[LocalWorkspaces, str]:
        folder = Path(self.model_dir)
        return LocalWorkspaces(str(folder.parent)), f"{RECORDS}-{short_name(folder.name)}"

    def _read(self, number: int, name: str) -> Version:
        path = join(self.model_dir, name)
        return read_version(self._base.backend, number, path, self._ledger.claim_on(number))

    def _visible(self, numbered: tuple[int, str]) -> Version | None:
        number, name = numbered
        version = self._read(number, name)
        if not version.problems:
            return version
        tasks = self._base.workspaces.tasks()
        if name in protocol.being_removed(tasks) or self._in_use(number, tasks):
            return None
        # Its writer, or its pruner, may have finished only just now.
        return self._read(number, name) if numbered in self._base.numbered() else None

    def _in_use(self, number: int, tasks: set[str]) -> bool:
        claim = self._ledger.claim_on(number) if tasks else None
        return claim is not None and claim.export in tasks


def refuse_pattern(model_dir: str) -> None:
    if not loads_from(model_dir):
        raise Refused(
            f"TensorFlow reads the brackets or backslashes in {model_dir} as a pattern, and would "
            "not find the weights there. Give a path without them; a link to the folder will do."
        )


def no_versions(model_dir: str) -> ExportError:
    return ExportError(
        f"{model_dir} has no versions. Give the folder of one model: the one that holds 1/, 2/, …"
    )
