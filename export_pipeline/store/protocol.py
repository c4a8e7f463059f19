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
from export_pipeline.store.ledger import Claim, Ending
from export_pipeline.store.shelves import Shelf, seal_of
from export_pipeline.store.workspaces import task_of
from export_pipeline.transforms.errors import ExportError

_PRUNING = "prune-"


def used_numbers(shelf: Shelf) -> set[int]:
    return {number for number, _ in shelf.numbered()} | shelf.ledger.claimed()


def number_taken(shelf: Shelf, number: int) -> ExportError:
    return ExportError(
        f"version_number {number} is taken in {shelf.model_dir}. A number is never used twice, "
        "even after its version is deleted, as servers would go on serving the old bytes under "
        "it. Choose a higher one, or leave version_number out."
    )


def commit(shelf: Shelf, claim: Claim, wanted: int | None = None) -> int:
    """Gives a staged version its number and installs it; or finds that a twin attempt has."""
    assert claim.export
    scratch = shelf.workspaces.path(claim.workspace)
    for turn in itertools.count():
        _require_staged(shelf, claim)
        used = _note_strangers(shelf, scratch)
        fresh = max(used, default=0) + 1 if wanted is None else wanted
        if fresh > HIGHEST_VERSION:
            raise ExportError(f"{shelf.model_dir} has no higher number left. Use a new folder.")
        number = shelf.ledger.try_number(claim.export, turn, fresh, scratch)
        # What an earlier attempt meant to try may since have been overtaken: that is struck out.
        overtaken = number < fresh and wanted is None
        try:
            standing = shelf.ledger.claim(number, Claim() if overtaken else claim, scratch)
            if standing.export == claim.export and settle(shelf, number, standing, scratch):
                return number
        except BaseException as error:
            if not isinstance(error, Unreachable):
                _give_up(shelf, number, claim, scratch)
            raise
        if number == wanted:
            break
    raise number_taken(shelf, number)


def settle(shelf: Shelf, number: int, claim: Claim, scratch: str) -> bool:
    """Sees a claim through. Returns whether its version was published, if since pruned."""
    path = join(shelf.model_dir, str(number))
    ending = shelf.ledger.ending_of(number)
    if not ending:
        if shelf.install(shelf.staged(claim.workspace), claim.tags, path):
            ending = shelf.ledger.ending_of(number)
        else:
            ending = shelf.ledger.end(number, Ending(cause="abandoned"), scratch)
    if ending:
        shelf.clear_remains(path)
    return not ending or ending.cause == "pruned"


def finish(shelf: Shelf, export: str, workspace: str) -> int | None:
    """Returns the number under which earlier attempts at an export published, helping them to."""
    scratch = shelf.workspaces.path(workspace)
    for number, claim in shelf.ledger.claims_of(export):
        if settle(shelf, number, claim, scratch):
            return number
    return None


def remove(shelf: Shelf, number: int, name: str) -> None:
    with shelf.workspaces.open(_PRUNING + name) as workspace:
        scratch = shelf.workspaces.path(workspace)
        shelf.ledger.claim(number, Claim(), scratch)
        shelf.ledger.end(number, Ending(cause="pruned"), scratch)
        shelf.withdraw(join(shelf.model_dir, name), workspace)


def being_removed(tasks: Iterable[str]) -> set[str]:
    return {task.removeprefix(_PRUNING) for task in tasks if task.startswith(_PRUNING)}


def recover(shelf: Shelf) -> None:
    """Finishes or clears away the work of dead writers."""
    for name in shelf.workspaces.names():
        task = task_of(name)
        if not task:  # Not a workspace: something like .DS_Store.
            continue
        with shelf.workspaces.seize(name) as dead:
            if dead:
                # In a workspace of our own, so that the task stays on record if we die too.
                with shelf.workspaces.open(task) as workspace:
                    _resume(shelf, task, workspace)
                    shelf.workspaces.remove(name)


def _resume(shelf: Shelf, task: str, workspace: str) -> None:
    if not task.startswith(_PRUNING):
        finish(shelf, task, workspace)
        return
    name = task.removeprefix(_PRUNING)
    number = version_number(name)
    if number is not None and shelf.ledger.ending_of(number):
        shelf.withdraw(join(shelf.model_dir, name), workspace)


def _note_strangers(shelf: Shelf, scratch: str) -> set[int]:
    """Records other tools' numbers, to outlast their folders. Returns all numbers ever used."""
    # Folders first: ours are claimed before they appear, so they cannot pass for strangers.
    present = {number for number, _ in shelf.numbered()}
    claimed = shelf.ledger.claimed()
    if claimed:
        shelf.ledger.claim_on(max(claimed))  # Refuses a store that a later format has written to.
    for number in present - claimed:
        shelf.ledger.claim(number, Claim(), scratch)
    return present | claimed


def _require_staged(shelf: Shelf, claim: Claim) -> None:
    if shelf.backend.files(shelf.staged(claim.workspace)).keys() != claim.tags.keys():
        raise StorageError(
            f"{shelf.model_dir}: the staged files were removed before they could be published. "
            "If this process was paused for minutes, another took it for dead. Run again."
        )


def _give_up(shelf: Shelf, number: int, claim: Claim, scratch: str) -> None:
    """After an error or a Ctrl-C, takes a half-installed version out of the servers' sight."""
    standing = shelf.ledger.claim_on(number)
    if not standing or standing.workspace != claim.workspace:
        return
    path = join(shelf.model_dir, str(number))
    shelf.revoke(shelf.staged(claim.workspace), claim.tags)
    if not shelf.backend.stat(join(path, seal_of(claim.tags))):
        try:
            shelf.ledger.end(number, Ending(cause="abandoned"), scratch)
        finally:  # A full store takes no record, but still deletes.
            shelf.clear_remains(path)
