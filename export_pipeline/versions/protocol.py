"""The steps that keep versions whole through races and crashes, with no lock on the store.

1. Stage the whole version in a workspace.
2. Claim a number. Claims are create-only and permanent, so no number is used twice. This is the
   commit: from here on, anyone can finish the job from the workspace.
3. Install the staged files under the number.
4. Remove the workspace.

A dead writer's workspace is thrown away if it died before step 2, and installed if after.
"""

import itertools
from collections.abc import Callable, Iterable

from export_pipeline.storage import StorageError, Unreachable, join
from export_pipeline.storage.locations import HIGHEST_VERSION, version_number
from export_pipeline.transforms.errors import ExportError
from export_pipeline.versions.folders import VersionFolder, commit_marker
from export_pipeline.versions.ledger import Claim, Tombstone
from export_pipeline.versions.workspaces import task_of

_PRUNING = "prune-"


def used_numbers(base: VersionFolder) -> set[int]:
    return {number for number, _ in base.numbered()} | base.ledger.claimed()


def number_taken(base: VersionFolder, number: int) -> ExportError:
    return ExportError(
        f"version_number {number} is taken in {base.model_dir}. A number is never used twice, "
        "even after its version is deleted, as servers would go on serving the old bytes under "
        "it. Choose a higher one, or leave version_number out."
    )


def commit(
    base: VersionFolder,
    claim: Claim,
    wanted: int | None = None,
    precondition: Callable[[], None] = lambda: None,
) -> int:
    """Gives a staged version its number and installs it; or finds that a twin attempt has.

    `precondition` may raise. A rival who claims after it takes the same number, so it runs again.
    """
    assert claim.export
    scratch = base.workspaces.path(claim.workspace)
    for turn in itertools.count():
        _require_staged(base, claim)
        used = _record_foreign_numbers(base, scratch)
        precondition()
        fresh = max(used, default=0) + 1 if wanted is None else wanted
        if fresh > HIGHEST_VERSION:
            raise ExportError(f"{base.model_dir} has no higher number left. Use a new folder.")
        number = base.ledger.try_number(claim.export, turn, fresh, scratch)
        # What an earlier attempt meant to try may since have been overtaken: that is struck out.
        overtaken = number < fresh and wanted is None
        try:
            standing = base.ledger.claim(number, Claim() if overtaken else claim, scratch)
            if standing.export == claim.export and settle(base, number, standing, scratch):
                return number
        except BaseException as error:
            if not isinstance(error, Unreachable):
                _give_up(base, number, claim, scratch)
            raise
        if number == wanted:
            break
    raise number_taken(base, number)


def settle(base: VersionFolder, number: int, claim: Claim, scratch: str) -> bool:
    """Sees a claim through. Returns whether its version was published, if since pruned."""
    path = join(base.model_dir, str(number))
    tombstone = base.ledger.tombstone_of(number)
    if not tombstone:
        if base.install(base.staged(claim.workspace), claim.tags, path):
            tombstone = base.ledger.tombstone_of(number)
        else:
            tombstone = base.ledger.mark_gone(number, Tombstone(cause="abandoned"), scratch)
    if tombstone:
        base.clear_remains(path)
    return not tombstone or tombstone.cause == "pruned"


def finish(base: VersionFolder, export: str, workspace: str) -> int | None:
    """Returns the number under which earlier attempts at an export published, helping them to."""
    scratch = base.workspaces.path(workspace)
    for number, claim in base.ledger.claims_of(export):
        if settle(base, number, claim, scratch):
            return number
    return None


def finish_rivals(base: VersionFolder, workspace: str) -> None:
    """Installs the versions that other exports have claimed, so that they count."""
    for task in base.workspaces.tasks() - {task_of(workspace), ""}:
        if not task.startswith(_PRUNING):
            finish(base, task, workspace)


def remove(base: VersionFolder, number: int, name: str) -> None:
    with base.workspaces.open(_PRUNING + name) as workspace:
        scratch = base.workspaces.path(workspace)
        base.ledger.claim(number, Claim(), scratch)
        base.ledger.mark_gone(number, Tombstone(cause="pruned"), scratch)
        base.withdraw(join(base.model_dir, name), workspace)


def being_removed(tasks: Iterable[str]) -> set[str]:
    return {task.removeprefix(_PRUNING) for task in tasks if task.startswith(_PRUNING)}


def recover(base: VersionFolder) -> None:
    """Finishes or clears away the work of dead writers."""
    for name in base.workspaces.names():
        task = task_of(name)
        if not task:  # Not a workspace: something like .DS_Store.
            continue
        with base.workspaces.seize(name) as dead:
            if dead:
                # In a workspace of our own, so that the task stays on record if we die too.
                with base.workspaces.open(task) as workspace:
                    _resume(base, task, workspace)
                    base.workspaces.remove(name)


def _resume(base: VersionFolder, task: str, workspace: str) -> None:
    if not task.startswith(_PRUNING):
        if (published := finish(base, task, workspace)) is not None:
            base.backend.abort_uploads(join(base.model_dir, str(published)))
        return
    name = task.removeprefix(_PRUNING)
    number = version_number(name)
    if number is not None and base.ledger.tombstone_of(number):
        base.withdraw(join(base.model_dir, name), workspace)


def _record_foreign_numbers(base: VersionFolder, scratch: str) -> set[int]:
    """Records other tools' numbers, to outlast their folders. Returns all numbers ever used."""
    # Folders first: ours are claimed before they appear, so they cannot pass for another tool's.
    present = {number for number, _ in base.numbered()}
    claimed = base.ledger.claimed()
    if claimed:
        base.ledger.claim_on(max(claimed))  # Refuses a store that a later format has written to.
    for number in present - claimed:
        base.ledger.claim(number, Claim(), scratch)
    return present | claimed


def _require_staged(base: VersionFolder, claim: Claim) -> None:
    if base.backend.files(base.staged(claim.workspace)).keys() != claim.tags.keys():
        raise StorageError(
            f"{base.model_dir}: the staged files were removed before they could be published. "
            "If this process was paused for minutes, another took it for dead. Run again."
        )


def _give_up(base: VersionFolder, number: int, claim: Claim, scratch: str) -> None:
    """After an error or a Ctrl-C, takes a half-installed version out of the servers' sight."""
    standing = base.ledger.claim_on(number)
    if not standing or standing.workspace != claim.workspace:
        return
    path = join(base.model_dir, str(number))
    base.revoke(base.staged(claim.workspace), claim.tags)
    if not base.backend.stat(join(path, commit_marker(claim.tags))):
        try:
            base.ledger.mark_gone(number, Tombstone(cause="abandoned"), scratch)
        finally:  # A full store takes no record, but still deletes.
            base.clear_remains(path)
