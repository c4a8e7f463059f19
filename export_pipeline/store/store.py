"""The versions of one model."""

import uuid
from dataclasses import replace
from pathlib import Path

from export_pipeline.storage import StorageError, absolute, is_remote, join
from export_pipeline.storage.bucket import in_parallel
from export_pipeline.storage.local import DISK, sync
from export_pipeline.storage.locations import HIGHEST_VERSION, AnyLocation
from export_pipeline.store import protocol
from export_pipeline.store.ledger import Claim, Hold, short_name
from export_pipeline.store.manifest import Manifest
from export_pipeline.store.shelves import TAKEN, shelf_at
from export_pipeline.store.staging import stage_folder, stage_version
from export_pipeline.store.version import Version, changed_files, read_version
from export_pipeline.store.workspaces import LocalWorkspaces, task_of
from export_pipeline.transforms.errors import ExportError, UsageError


class VersionStore:
    """A Serving base path, which any number of processes may use at once.

    Nothing is created before the first `publish`, and methods that only look never write.
    """

    def __init__(self, model_dir: AnyLocation) -> None:
        self.model_dir = absolute(model_dir)
        self._shelf = shelf_at(self.model_dir)
        self._ledger = self._shelf.ledger

    def versions(self) -> list[Version]:
        """Lowest first, damaged ones too, but not those that are on their way in or out."""
        found = in_parallel(self._visible, self._shelf.numbered())
        return [version for version in found if version]

    def newest(self) -> Version | None:
        """The version that a server would load, whatever its state."""
        return next(filter(None, map(self._visible, reversed(self._shelf.numbered()))), None)

    def check(self, version: Version, *, thorough: bool = False) -> list[str]:
        """All that is wrong with a version's files. Without a manifest, only names are checked.

        Unless `thorough`, a bucket's own checksums spare the download of files that it vouches for.
        """
        claim = self._ledger.claim_on(version.number)
        now = read_version(self._shelf.backend, version.number, version.path, claim)
        good_tags = claim.tags if claim and not thorough else {}
        return [*now.problems, *changed_files(self._shelf.backend, now, good_tags)]

    def check_number(self, number: int) -> str | None:
        """Refuses a user's number that is taken. Returns a warning if servers would ignore it."""
        if not 0 <= number <= HIGHEST_VERSION:
            raise ExportError(f"version_number must be from 0 to {HIGHEST_VERSION}, not {number}.")
        if number in protocol.used_numbers(self._shelf):
            raise protocol.number_taken(self._shelf, number)
        return self.warning_for(number)

    def warning_for(self, number: int) -> str | None:
        """Says so if a server would pass over this number."""
        highest = max((found for found, _ in self._shelf.numbered()), default=number)
        if highest <= number:
            return None
        return (
            f"version {number} is lower than version {highest} in {self.model_dir}: a server loads "
            "only the highest by default, and will ignore it"
        )

    def publish(
        self, folder: Path, manifest: Manifest, export_id: str, number: int | None = None
    ) -> Version:
        """Makes `folder` the next version, or version `number`: all of it or nothing.

        Calls with one `export_id` publish once between them, and all return that version. Files
        may be hard-linked, so afterwards they can be deleted but must not be rewritten.
        """
        self.recover()
        export = short_name(export_id)
        published = None
        if not is_remote(self.model_dir) and not Path(self.model_dir).exists():
            published = self._publish_first(folder, manifest, export, number)
        if published is None:
            published = self._publish(folder, manifest, export, number)
        version = self._read(published, str(published))
        # It may have been pruned already.
        return version if version.manifest else replace(version, manifest=manifest)

    def rollback(self, to: int | None = None) -> Version:
        """Republishes an old version's bytes under a new number, and holds the sources after it.

        The default is the last good version before the newest, so that doing it again goes
        further back.
        """
        self.recover()
        versions = self.versions()
        if not versions:
            raise ExportError(f"{self.model_dir} has no versions. Check the path.")
        target = self._previous(versions) if to is None else self._chosen(versions, to)
        export = short_name(uuid.uuid4().hex)
        with self._shelf.workspaces.open(export) as workspace:
            claim = Claim(
                export=export,
                workspace=workspace,
                tags=stage_version(self._shelf, workspace, target),
                source_key=target.manifest.source_key if target.manifest else None,
                restores=_origin(target),
            )
            # Holds first: no crash may leave a rollback that the next export undoes.
            self._hold_sources(target, versions, workspace)
            number = protocol.commit(self._shelf, claim)
        return self._read(number, str(number))

    def held(self, source_key: str) -> Hold | None:
        """Whether this source was rolled back. As text, the answer is the reason to give."""
        return self._ledger.hold_on(source_key)

    def release(self, source_key: str) -> None:
        """Ends the hold on a source, if there is one."""
        self._ledger.release(source_key)

    def prune(self, keep: int, dry_run: bool = False, *, spare: int | None = None) -> list[Version]:
        """Removes all but the `keep` highest versions, and returns those removed.

        The last good version always stays, and so does `spare`: one just published, known as good.
        """
        if keep < 1:
            raise UsageError(f"at least 1 version must be kept, not {keep}.")
        if not dry_run:
            self.recover()
        versions = self.versions()
        kept = set(sorted({version.number for version in versions})[-keep:])
        doomed = [version for version in versions if version.number not in {*kept, spare}]
        if doomed and spare not in kept:
            last_good = next((v for v in reversed(versions) if not self.check(v)), None)
            doomed = [version for version in doomed if version is not last_good]
        tasks = self._shelf.workspaces.tasks()
        doomed = [version for version in doomed if not self._in_use(version.number, tasks)]
        if not dry_run:
            for version in doomed:
                protocol.remove(self._shelf, version.number, version.path.rpartition("/")[2])
        return doomed

    def recover(self) -> None:
        """Finishes or clears away what crashed writers left. Live writers' files stay untouched."""
        protocol.recover(self._shelf)
        if not is_remote(self.model_dir):
            beside, task = self._beside()
            for name in beside.names():
                if task_of(name) == task:
                    with beside.seize(name) as dead:
                        if dead:
                            beside.remove(name)

    def _publish(self, folder: Path, manifest: Manifest, export: str, number: int | None) -> int:
        with self._shelf.workspaces.open(export) as workspace:
            earlier = protocol.finish(self._shelf, export, workspace)
            if earlier is not None:
                return earlier
            claim = Claim(
                export=export,
                workspace=workspace,
                tags=stage_folder(self._shelf, workspace, folder, manifest),
                source_key=manifest.source_key,
            )
            return protocol.commit(self._shelf, claim, number)

    def _publish_first(
        self, folder: Path, manifest: Manifest, export: str, number: int | None
    ) -> int | None:
        """Builds the whole store to one side, so that the base path is never seen empty.

        Returns None if another writer made the folder first.
        """
        beside, task = self._beside()
        with beside.open(task) as workspace:
            nest = join(beside.path(workspace), "store")
            try:
                published = VersionStore(nest)._publish(folder, manifest, export, number)
            except StorageError as error:
                raise StorageError(str(error).replace(nest, self.model_dir)) from error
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
        return LocalWorkspaces(str(folder.parent)), f".export-pipeline-{short_name(folder.name)}"

    def _read(self, number: int, name: str) -> Version:
        path = join(self.model_dir, name)
        return read_version(self._shelf.backend, number, path, self._ledger.claim_on(number))

    def _visible(self, numbered: tuple[int, str]) -> Version | None:
        number, name = numbered
        version = self._read(number, name)
        if not version.problems:
            return version
        tasks = self._shelf.workspaces.tasks()
        if name in protocol.being_removed(tasks) or self._in_use(number, tasks):
            return None
        # Its writer, or its pruner, may have finished only just now.
        return self._read(number, name) if numbered in self._shelf.numbered() else None

    def _in_use(self, number: int, tasks: set[str]) -> bool:
        claim = self._ledger.claim_on(number) if tasks else None
        return claim is not None and claim.export in tasks

    def _previous(self, versions: list[Version]) -> Version:
        current = _origin(versions[-1])
        for version in reversed(versions):
            hold = version.manifest and self.held(version.manifest.source_key)
            rolled_back = hold and hold.version == version.number
            if version.number < current and not rolled_back and not self.check(version):
                return version
        raise ExportError(
            f"{self.model_dir} has no good version before version {current} to roll back to. "
            f"It has {_listed(versions)}; --to=N chooses one."
        )

    def _chosen(self, versions: list[Version], number: int) -> Version:
        version = next((version for version in versions if version.number == number), None)
        if not version:
            raise ExportError(
                f"{self.model_dir} has no version {number}. It has {_listed(versions)}."
            )
        if version is versions[-1]:
            raise ExportError(f"version {number} is already the newest. Choose an earlier one.")
        if problems := self.check(version):
            raise ExportError(f"{version.path} is damaged: {'; '.join(problems)}. Choose another.")
        return version

    def _hold_sources(self, target: Version, versions: list[Version], workspace: str) -> None:
        """Holds the source of every version after the target, pruned ones too."""
        later = sorted(number for number in self._ledger.claimed() if number > target.number)
        claims = zip(later, in_parallel(self._ledger.claim_on, later), strict=True)
        sources = {number: claim.source_key for number, claim in claims if claim}
        sources |= {
            version.number: version.manifest.source_key
            for version in versions
            if version.manifest and version.number > target.number
        }
        restored, newest = target.manifest, versions[-1].manifest
        # The restored source is free, unless it is its export by other libraries that went wrong.
        suspect = restored and newest and restored.source_key == newest.source_key
        free = restored.source_key if restored and not suspect else None
        for number, source_key in sorted(sources.items(), reverse=True):
            if source_key and source_key != free:
                hold = Hold(version=number, to=target.number)
                self._ledger.hold(source_key, hold, self._shelf.workspaces.path(workspace))
        if free:
            self.release(free)


def _origin(version: Version) -> int:
    return version.number if version.restores is None else version.restores


def _listed(versions: list[Version]) -> str:
    numbers = [str(version.number) for version in versions]
    return ", ".join(numbers if len(numbers) <= 12 else [*numbers[:3], "…", *numbers[-8:]])
