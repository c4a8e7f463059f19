"""The steps that keep versions whole through races and crashes, with no lock on the store.

1. Stage the whole version in a workspace.
2. Claim a number. Claims are create-only and permanent, so no number is used twice. This is the
   commit: from here on, anyone can finish the job from the workspace.
3. Install the staged files under the number.
4. Remove the workspace.

A dead writer's workspace is thrown away if it died before step 2, and installed if after.
"""

import itertools
from collections.abc import Iterable

from export_pipeline.storage import StorageError, Unreachable, join
from export_pipeline.storage.locations import HIGHEST_VERSION, version_number
from export_pipeline.transforms.errors import ExportError
from export_pipeline.versions.folders import VersionFolder, commit_marker
from export_pipeline.versions.ledger import Claim, Ending
from export_pipeline.versions.workspaces import task_of

_PRUNING = "prune-"


def used_numbers(home: VersionFolder) -> set[int]:
    return {number for number, _ in home.numbered()} | home.ledger.claimed()


def number_taken(home: VersionFolder, number: int) -> ExportError:
    return ExportError(
        f"version_number {number} is taken in {home.model_dir}. A number is never used twice, "
        "even after its version is deleted, as servers would go on serving the old bytes under "
        "it. Choose a higher one, or leave version_number out."
    )


def commit(home: VersionFolder, claim: Claim, wanted: int | None = None) -> int:
    """Gives a staged version its number and installs it; or finds that a twin attempt has."""
    assert claim.export
    scratch = home.workspaces.path(claim.workspace)
    for turn in itertools.count():
        _require_staged(home, claim)
        used = _note_strangers(home, scratch)
        fresh = max(used, default=0) + 1 if wanted is None else wanted
        if fresh > HIGHEST_VERSION:
            raise ExportError(f"{home.model_dir} has no higher number left. Use a new folder.")
        number = home.ledger.try_number(claim.export, turn, fresh, scratch)
        # What an earlier attempt meant to try may since have been overtaken: that is struck out.
        overtaken = number < fresh and wanted is None
        try:
            standing = home.ledger.claim(number, Claim() if overtaken else claim, scratch)
            if standing.export == claim.export and settle(home, number, standing, scratch):
                return number
        except BaseException as error:
            if not isinstance(error, Unreachable):
                _give_up(home, number, claim, scratch)
            raise
        if number == wanted:
            break
    raise number_taken(home, number)


def settle(home: VersionFolder, number: int, claim: Claim, scratch: str) -> bool:
    """Sees a claim through. Returns whether its version was published, if since pruned."""
    path = join(home.model_dir, str(number))
    ending = home.ledger.ending_of(number)
    if not ending:
        if home.install(home.staged(claim.workspace), claim.tags, path):
            ending = home.ledger.ending_of(number)
        else:
            ending = home.ledger.end(number, Ending(cause="abandoned"), scratch)
    if ending:
        home.clear_remains(path)
    return not ending or ending.cause == "pruned"


def finish(home: VersionFolder, export: str, workspace: str) -> int | None:
    """Returns the number under which earlier attempts at an export published, helping them to."""
    scratch = home.workspaces.path(workspace)
    for number, claim in home.ledger.claims_of(export):
        if settle(home, number, claim, scratch):
            return number
    return None


def remove(home: VersionFolder, number: int, name: str) -> None:
    with home.workspaces.open(_PRUNING + name) as workspace:
        scratch = home.workspaces.path(workspace)
        home.ledger.claim(number, Claim(), scratch)
        home.ledger.end(number, Ending(cause="pruned"), scratch)
        home.withdraw(join(home.model_dir, name), workspace)


def being_removed(tasks: Iterable[str]) -> set[str]:
    return {task.removeprefix(_PRUNING) for task in tasks if task.startswith(_PRUNING)}


def recover(home: VersionFolder) -> None:
    """Finishes or clears away the work of dead writers."""
    for name in home.workspaces.names():
        task = task_of(name)
        if not task:  # Not a workspace: something like .DS_Store.
            continue
        with home.workspaces.seize(name) as dead:
            if dead:
                # In a workspace of our own, so that the task stays on record if we die too.
                with home.workspaces.open(task) as workspace:
                    _resume(home, task, workspace)
                    home.workspaces.remove(name)


def _resume(home: VersionFolder, task: str, workspace: str) -> None:
    if not task.startswith(_PRUNING):
        finish(home, task, workspace)
        return
    name = task.removeprefix(_PRUNING)
    number = version_number(name)
    if number is not None and home.ledger.ending_of(number):
        home.withdraw(join(home.model_dir, name), workspace)


def _note_strangers(home: VersionFolder, scratch: str) -> set[int]:
    """Records other tools' numbers, to outlast their folders. Returns all numbers ever used."""
    # Folders first: ours are claimed before they appear, so they cannot pass for strangers.
    present = {number for number, _ in home.numbered()}
    claimed = home.ledger.claimed()
    if claimed:
        home.ledger.claim_on(max(claimed))  # Refuses a store that a later format has written to.
    for number in present - claimed:
        home.ledger.claim(number, Claim(), scratch)
    return present | claimed


def _require_staged(home: VersionFolder, claim: Claim) -> None:
    if home.backend.files(home.staged(claim.workspace)).keys() != claim.tags.keys():
        raise StorageError(
            f"{home.model_dir}: the staged files were removed before they could be published. "
            "If this process was paused for minutes, another took it for dead. Run again."
        )


def _give_up(home: VersionFolder, number: int, claim: Claim, scratch: str) -> None:
    """After an error or a Ctrl-C, takes a half-installed version out of the servers' sight."""
    standing = home.ledger.claim_on(number)
    if not standing or standing.workspace != claim.workspace:
        return
    path = join(home.model_dir, str(number))
    home.revoke(home.staged(claim.workspace), claim.tags)
    if not home.backend.stat(join(path, commit_marker(claim.tags))):
        try:
            home.ledger.end(number, Ending(cause="abandoned"), scratch)
        finally:  # A full store takes no record, but still deletes.
            home.clear_remains(path)
