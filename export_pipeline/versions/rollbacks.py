"""Which version a rollback restores, and which exports it holds back."""

from collections.abc import Callable
from dataclasses import replace

from export_pipeline.storage.parallel import in_parallel
from export_pipeline.transforms.errors import ExportError
from export_pipeline.versions.folders import VersionFolder
from export_pipeline.versions.ledger import Hold, Ledger
from export_pipeline.versions.version import Version, listed, numbered

Check = Callable[[Version], list[str]]


def previous(versions: list[Version], ledger: Ledger, check: Check) -> Version:
    """The last version before the newest that is neither damaged nor rolled back."""
    current = versions[-1].origin
    is_served = any(version.kind == "savedmodel" for version in versions)
    for version in reversed(versions):
        if version.number < current and (version.kind == "savedmodel" or not is_served):
            hold = version.manifest and ledger.hold_on_export(version.manifest)
            if not (hold and hold.to < version.number <= hold.version) and not check(version):
                return version
    others = f" It has {listed(versions)}; --to=N chooses one." if len(versions) > 1 else ""
    raise ExportError(f"There is no good version before version {current} to go back to.{others}")


def chosen(versions: list[Version], number: int, check: Check) -> Version:
    version = numbered(versions, number)
    if version is versions[-1]:
        raise ExportError(f"Version {number} is already the newest. Choose an earlier one.")
    if problems := check(version):
        raise ExportError(f"{version.path} is damaged: {'; '.join(problems)}. Choose another.")
    return version


def same_source(source_key: str, other: str) -> bool:
    """Whether two source keys share a mark. A `MARK@LIBRARIES` counts only under other ones."""
    ours, theirs = (
        dict(mark.partition("@")[::2] for mark in key.split()) for key in (source_key, other)
    )
    # Under the same libraries, another graph is another model.
    return any(not ours[mark] or ours[mark] != theirs[mark] for mark in ours.keys() & theirs)


def hold_exports(
    base: VersionFolder, workspace: str, versions: list[Version], target: Version
) -> None:
    """Holds the source of every later version; of the target's own source, only their exports."""
    ledger, restored = base.ledger, target.manifest
    names = set()
    for hold in _rolled_back(ledger, versions, target):
        if not (restored and same_source(hold.source_key, restored.source_key)):
            hold = replace(hold, inputs=None)
        elif hold.inputs is None and hold.version != versions[-1].number:
            continue  # Nothing tells this export from the target, which it would hold too.
        ledger.hold(hold, base.workspaces.path(workspace))
        names.add(hold.name)
    for hold in ledger.holds() if restored else ():
        assert restored
        is_on_target = hold.inputs in (None, restored.inputs)
        # A hold from an earlier rollback to these very bytes is on something else.
        is_settled = hold.name in names or hold.to in (target.number, target.origin)
        if same_source(hold.source_key, restored.source_key) and is_on_target and not is_settled:
            ledger.release(hold.name)


def _rolled_back(ledger: Ledger, versions: list[Version], target: Version) -> list[Hold]:
    """A hold on each export after the target, deleted ones too, highest first."""
    later = [number for number in ledger.claimed() if number > target.number]
    claims = zip(later, in_parallel(ledger.claim_on, later), strict=True)
    exports = {
        number: (claim.source_key, claim.inputs)
        for number, claim in claims
        if claim and claim.restores != target.origin and not _abandoned(ledger, number)
    }
    for version in versions:
        if (manifest := version.manifest) and version.number > target.number:
            is_target = target.manifest and manifest.key == target.manifest.key
            exports[version.number] = (None if is_target else manifest.source_key, manifest.inputs)
    return [
        Hold(source_key=source_key, inputs=inputs, version=number, to=target.number)
        for number, (source_key, inputs) in sorted(exports.items(), reverse=True)
        if source_key
    ]


def _abandoned(ledger: Ledger, number: int) -> bool:
    tombstone = ledger.tombstone_of(number)
    return tombstone is not None and tombstone.cause == "abandoned"
