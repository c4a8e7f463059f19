"""Races and kills real processes on one version store, and audits what a server would have seen.

    python -m benchmarks.stress            # a temporary folder
    python -m benchmarks.stress --minio    # a MinIO of its own, on loopback

Every file says which attempt wrote it, so the audit needs none of the store's own records.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from export_pipeline import storage
from export_pipeline.storage.schemes import backend_for
from export_pipeline.versions import Manifest, VersionStore

SEAL = "saved_model.pb"
FILES = {
    SEAL: 2_000,
    "variables/variables.index": 200,
    "variables/variables.data-00000-of-00001": 300_000,
    "assets/vocabulary.txt": 5_000,
}
FAULTS = ("lost", "mixed", "duplicated", "reused", "failed", "left over")
KEEP = 3
PRUNERS = 2
TWINS = 0.1
"""The share of exports that run twice at once, as a Beam runner may have them do."""


def content(attempt: str, name: str) -> bytes:
    return f"{attempt}\n".encode() + random.Random(f"{attempt} {name}").randbytes(FILES[name])


@dataclass
class Arena:
    """What the processes do. They report by appending lines to one file."""

    model_dir: str
    scratch: Path

    def report(self, event: str, **facts: Any) -> None:
        with (self.scratch / "events").open("a") as log:
            log.write(json.dumps({"event": event, **facts}) + "\n")

    def publish(self, attempt: str, fuse: float | None) -> None:
        export = attempt.partition("/")[0]
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            for name in FILES:
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(content(attempt, name))
            store = VersionStore(self.model_dir)
            manifest = Manifest(key=export, source_key=export)
            number = self._mortal(
                fuse, lambda: store.publish(Path(folder), manifest, export)
            ).number
        self.report("published", number=number, export=export)
        if not self.load(number):
            self.miss(number)

    def prune(self, fuse: float | None) -> None:
        store = VersionStore(self.model_dir)
        for number in self.numbers():  # So that little is pruned unseen.
            self.load(number)
        for version in self._mortal(fuse, lambda: store.prune(KEEP)):
            self.report("pruned", number=version.number)

    def serve(self) -> None:
        """Polls and loads, as a server does."""
        loaded: set[int] = set()
        while not (self.scratch / "stop").exists():
            before, loaded = loaded, {number for number in self.numbers() if self.load(number)}
            for number in before - loaded:
                self.miss(number)
            time.sleep(0.2 if storage.is_remote(self.model_dir) else 0.01)

    def numbers(self) -> list[int]:
        names = backend_for(self.model_dir).children(self.model_dir)
        return sorted(int(name) for name in names if name.isdigit())

    def load(self, number: int) -> bool:
        """Reads a version, and returns whether it would have loaded."""
        path = storage.join(self.model_dir, str(number))
        on_disk = not storage.is_remote(path) and Path(path).exists()
        found = {}
        with contextlib.suppress(storage.Missing):
            for name in FILES:
                found[name] = storage.read_bytes(storage.join(path, name))
        attempt = found.get(SEAL, b"").partition(b"\n")[0].decode()
        if any(data != content(attempt, name) for name, data in found.items()):
            self.report("mixed", number=number)
        elif len(found) == len(FILES):
            self.report("loaded", number=number, attempt=attempt)
            return True
        # A part may be missing only if the version was pruned under us. On disk it goes at once.
        elif (on_disk and Path(path).exists()) or (found and storage.exists(f"{path}/{SEAL}")):
            self.report("mixed", number=number)
        return False

    def miss(self, number: int) -> None:
        """A version may be gone only if enough higher ones have displaced it."""
        # A listing is not a snapshot, so it can miss both ends of a change.
        listed = {found for _ in range(3) for found in self.numbers()}
        if sum(found > number for found in listed) < KEEP:
            self.report("lost", number=number)

    def _mortal(self, fuse: float | None, work: Callable[[], Any]) -> Any:
        """Does the work, unless SIGKILL comes first, after `fuse` seconds."""
        timer = threading.Timer(fuse or 0, os.kill, (os.getpid(), signal.SIGKILL))
        if fuse is not None:
            timer.start()
        start = time.monotonic()
        try:
            outcome = work()
        finally:
            timer.cancel()
        self.report(
            "timed", role=multiprocessing.current_process().name, took=time.monotonic() - start
        )
        return outcome


@dataclass
class Referee:
    """Keeps the writers and the pruners going until the publishes and the kills are reached."""

    arena: Arena
    options: argparse.Namespace
    events: list[dict[str, Any]] = field(default_factory=list)
    kills: dict[str, int] = field(default_factory=lambda: {"writer": 0, "pruner": 0})
    exports: int = 0

    def __post_init__(self) -> None:
        self._random = random.Random(self.options.seed)
        self._running: dict[int, tuple[BaseProcess, str]] = {}
        self._waiting: deque[str] = deque()
        self._attempts = 0
        (self.arena.scratch / "events").touch()

    def run(self) -> None:
        with (self.arena.scratch / "events").open() as log:
            self._start("server", self.arena.serve)
            try:
                while self._fill():
                    for sentinel in wait(list(self._running)):
                        self._reap(sentinel)
                    self.events += map(json.loads, log.readlines())
            finally:
                (self.arena.scratch / "stop").touch()
                for sentinel in list(self._running):
                    self._reap(sentinel)
            VersionStore(self.arena.model_dir).prune(KEEP)
            for number in self.arena.numbers():
                if not self.arena.load(number):
                    self.arena.report("left over", number=number)
            self.events += map(json.loads, log.readlines())

    def _fill(self) -> bool:
        roles = [process.name for process, _ in self._running.values()]
        for _ in range(self.options.writers - roles.count("writer")):
            more = self.exports < self.options.publishes or self._owed() > 0
            if more and not self._waiting:
                self.exports += 1
                self._waiting += [f"export-{self.exports}"] * (1 + (self._random.random() < TWINS))
            if self._waiting:
                export = self._waiting.popleft()
                self._attempts += 1
                attempt, fuse = f"{export}/{self._attempts}", self._fuse("writer")
                self._start("writer", self.arena.publish, attempt, fuse, export=export)
                roles.append("writer")
        for _ in range(PRUNERS - roles.count("pruner")):
            self._start("pruner", self.arena.prune, self._fuse("pruner"))
        return "writer" in roles

    def _owed(self) -> int:
        return self.options.kills - self.kills["writer"]

    def _fuse(self, role: str) -> float | None:
        """For half of the processes, a moment within the time that such work has been taking."""
        took = [event["took"] for event in self.events if event.get("role") == role][-16:]
        if not took or self._owed() <= 0 or self._random.random() < 0.5:
            return None
        return self._random.uniform(0, statistics.mean(took))

    def _start(self, role: str, work: Callable[..., None], *args: Any, export: str = "") -> None:
        process = multiprocessing.get_context("fork").Process(target=work, args=args, name=role)
        process.start()
        self._running[process.sentinel] = (process, export)

    def _reap(self, sentinel: int) -> None:
        process, export = self._running.pop(sentinel)
        process.join()
        if process.exitcode == -signal.SIGKILL:
            self.kills[process.name] += 1
            self._waiting += [export] if export else []
        elif process.exitcode:
            self.arena.report("failed", role_of=process.name)


def audit(referee: Referee) -> dict[str, int]:
    events: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for event in referee.events:
        events[event["event"]].append(event)
    numbers_of, exports_in, attempts_in = defaultdict(set), defaultdict(set), defaultdict(set)
    for event in events["loaded"]:
        attempts_in[event["number"]].add(event["attempt"])
    for event in events["published"] + events["loaded"]:
        export = event.get("export") or event["attempt"].partition("/")[0]
        numbers_of[export].add(event["number"])
        exports_in[event["number"]].add(export)
    arena = referee.arena
    should_stand = set(sorted(exports_in)[-KEEP:])
    lost = {event["number"] for event in events["lost"]} | (should_stand - set(arena.numbers()))
    workspaces = storage.glob(storage.join(arena.model_dir, ".export-pipeline/work/*"))
    return {
        "writers": referee.options.writers,
        "publishes": len({event["export"] for event in events["published"]}),
        "writers killed": referee.kills["writer"],
        "pruners killed": referee.kills["pruner"],
        "pruned": len({event["number"] for event in events["pruned"]}),
        "versions loaded": len(attempts_in),
        "loads": len(events["loaded"]),
        "lost": len(lost),
        "mixed": len({event["number"] for event in events["mixed"]}),
        "duplicated": sum(len(numbers) > 1 for numbers in numbers_of.values()),
        "reused": sum(len(exports_in[n]) > 1 or len(attempts_in[n]) > 1 for n in exports_in),
        "failed": len(events["failed"]),
        "left over": len(events["left over"]) + len(workspaces),
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--model_dir", help="a new folder, gs:// or s3://; default: a temporary one")
    place.add_argument("--minio", action="store_true", help="start MinIO, and use a bucket there")
    parser.add_argument("--writers", type=int, default=8)
    parser.add_argument("--publishes", type=int, default=200)
    parser.add_argument("--kills", type=int, default=100, help="of writers; pruners die as well")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stress-")))
        model_dir = options.model_dir or str(scratch / "model")
        if options.minio:
            from tests.servers import Minio

            server = stack.enter_context(Minio())
            os.environ.update(server.environment)
            model_dir = storage.join(server.new_bucket(), "model")
        if storage.exists(model_dir):
            parser.error(f"{model_dir} is not empty, and its versions would be pruned")
        referee = Referee(Arena(storage.absolute(model_dir), scratch), options)
        referee.run()
        figures = audit(referee)
    lines = (f"{name:<16}{count:>6}" for name, count in figures.items())
    print(json.dumps(figures) if options.json else "\n".join(lines))
    return int(any(figures[fault] for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
