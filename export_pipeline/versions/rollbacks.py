"""Which version a rollback restores, and which sources it holds back."""

from collections.abc import Callable

from export_pipeline.storage.parallel import in_parallel
from export_pipeline.transforms.errors import ExportError
from export_pipeline.versions.folders import VersionFolder
from export_pipeline.versions.ledger import Hold, Ledger
from export_pipeline.versions.version import Version

Check = Callable[[Version], list[str]]


def previous(versions: list[Version], ledger: Ledger, check: Check) -> Version:
    """The last version before the one being served that is neither damaged nor rolled back."""
    current = versions[-1].origin
    for version in reversed(versions):
        hold = version.manifest and ledger.hold_on(version.manifest.source_key)
        rolled_back = hold and hold.to < version.number <= hold.version
        if version.number < current and not rolled_back and not check(version):
            return version
    others = f" It has {_listed(versions)}; --to=N chooses one." if len(versions) > 1 else ""
    raise ExportError(f"There is no good version before version {current} to go back to.{others}")


def chosen(versions: list[Version], number: int, check: Check) -> Version:
    version = next((version for version in versions if version.number == number), None)
    if not version:
        raise ExportError(f"There is no version {number}. Choose from {_listed(versions)}.")
    if version is versions[-1]:
        raise ExportError(f"Version {number} is already the newest. Choose an earlier one.")
    if problems := check(version):
        raise ExportError(f"{version.path} is damaged: {'; '.join(problems)}. Choose another.")
    return version


def hold_sources(
    base: VersionFolder, workspace: str, versions: list[Version], target: Version
) -> None:
    """Holds the source of every version after the target, deleted ones too."""
    ledger = base.ledger
    later = [number for number in ledger.claimed() if number > target.number]
    claims = zip(later, in_parallel(ledger.claim_on, later), strict=True)
    sources = {n: claim.source_key for n, claim in claims if claim and not _abandoned(ledger, n)}
    sources |= {
        version.number: version.manifest.source_key
        for version in versions
        if version.manifest and version.number > target.number
    }
    restored, newest = target.manifest, versions[-1].manifest
    # The restored source is free, unless what went wrong was its export with other libraries.
    suspect = restored and newest and restored.source_key == newest.source_key
    free = restored.source_key if restored and not suspect else None
    for number, source_key in sorted(sources.items(), reverse=True):
        if source_key and source_key != free:
            hold = Hold(source_key=source_key, version=number, to=target.number)
            ledger.hold(hold, base.workspaces.path(workspace))
    if free:
        ledger.release(free)


def _abandoned(ledger: Ledger, number: int) -> bool:
    tombstone = ledger.tombstone_of(number)
    return tombstone is not None and tombstone.cause == "abandoned"


def _listed(versions: list[Version]) -> str:
    numbers = [str(version.number) for version in versions]
    return ", ".join(numbers if len(numbers) <= 12 else [*numbers[:3], "…", *numbers[-8:]])
