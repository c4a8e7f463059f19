import json
import subprocess
import sys
from pathlib import Path

import pytest

_STRESS = """
import shutil, sys
from pathlib import Path
from types import SimpleNamespace
from benchmarks import stress

class Careless(stress.VersionStore):
    # Writes straight into the next number, and prunes the newest.
    def publish(self, folder, manifest, export_id):
        number = len(list(Path(self.model_dir).glob("*"))) + 1
        for name in stress.FILES:
            stress.storage.upload(folder / name, f"{self.model_dir}/{number}/{name}")
        return SimpleNamespace(number=number)

    def prune(self, keep):
        for folder in sorted(Path(self.model_dir).glob("*"))[keep:]:
            shutil.rmtree(folder, ignore_errors=True)
        return []

if sys.argv.pop(1) == "careless":
    stress.VersionStore = Careless
sys.exit(stress.main())
"""


def stress(store, *options):
    done = subprocess.run(
        [sys.executable, "-c", _STRESS, store, "--json", "--seed=1", *options],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=900,
    )
    return done.returncode, json.loads(done.stdout or pytest.fail(done.stderr)), done.stderr


@pytest.mark.parametrize("anywhere", ["disk", "s3"], indirect=True)
@pytest.mark.slow
def test_races_kills_and_pruning_harm_no_version(anywhere):
    publishes, kills = (8, 4) if "://" in anywhere else (30, 15)
    sizes = ("--writers=4", f"--publishes={publishes}", f"--kills={kills}")

    code, figures, errors = stress("real", f"--model_dir={anywhere}/model", *sizes)

    assert code == 0, f"{figures}\n{errors}"
    assert figures["publishes"] >= publishes
    assert figures["writers killed"] >= kills
    assert figures["loads"] >= publishes


def test_the_audit_catches_a_careless_store():
    code, figures, _ = stress("careless", "--publishes=40", "--kills=10")
    assert code == 1
    assert figures["reused"] > 0
    assert figures["lost"] + figures["mixed"] > 0
