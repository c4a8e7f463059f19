"""Which versions a store can do without."""

from collections.abc import Callable

from export_pipeline.versions.version import Version


def expendable(
    versions: list[Version], keep: int, spare: int | None, is_good: Callable[[Version], bool]
) -> list[Version]:
    """All but the `keep` highest, `spare`, the last good version and the last good SavedModel.

    Where none is good, all stay.
    """
    kept = {*sorted({version.number for version in versions})[-keep:], spare}
    doomed = [version for version in versions if version.number not in kept]
    if not doomed or not (last_good := next(filter(is_good, reversed(versions)), None)):
        return []
    last_served: Version | None = last_good
    if last_good.kind != "savedmodel":
        served = [version for version in versions if version.kind == "savedmodel"]
        last_served = next(filter(is_good, reversed(served)), None)
    return [version for version in doomed if version not in (last_good, last_served)]
