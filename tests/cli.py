"""Runs the real executable, as a user would."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

EXECUTABLE = str(Path(sys.executable).with_name("export-pipeline"))


@dataclass(frozen=True)
class Finished:
    returncode: int
    stdout: str
    stderr: str

    @property
    def json(self):
        """The document on stdout, of a command that was given --json."""
        return json.loads(self.stdout)

    @property
    def exports(self):
        """The results of `run --json` or `export --json`, by name."""
        return {result["name"]: result for result in self.json["exports"]}


def environment(**extra):
    """The environment of a user's shell: without what conftest.py sets for tests in process."""
    ours = ("TF_CPP_MIN_LOG_LEVEL", "TF_USE_LEGACY_KERAS")
    return {name: value for name, value in os.environ.items() if name not in ours} | extra


def command(*args, cwd=None, env=None, expect=None, timeout=300):
    """Runs `export-pipeline ARGS` with the extra variables `env`; `expect` is its exit code."""
    done = subprocess.run(
        [EXECUTABLE, *map(str, args)],
        cwd=cwd,
        env=environment(**(env or {})),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert expect in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}{done.stderr}"
    return Finished(done.returncode, done.stdout, done.stderr)
