"""How a run tells a display what is going on."""

from export_pipeline.plan.result import Result


class Watcher:
    """Hears of a run's progress, from any thread. This one ignores it."""

    def doing(self, name: str, label: str, done: int = 0, total: int | None = None) -> None:
        """An export has begun some work, or has got further with it."""

    def waiting(self, name: str) -> None:
        """An export is planned, and waits for its turn."""

    def finished(self, result: Result) -> None:
        """An export has its result."""
