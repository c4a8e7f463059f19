"""The example in configs/canary, as it stands."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from export_pipeline.versions.serving_entries import ServingEntries
from tests.cli import EXECUTABLE, environment
from tests.platforms import needs_tf_transform


@pytest.mark.slow
def test_from_raw_rows_to_a_promoted_canary(tmp_path):
    needs_tf_transform()
    shutil.copytree(Path(__file__).parents[1] / "configs", tmp_path / "configs")
    path = os.pathsep.join([str(Path(EXECUTABLE).parent), os.environ["PATH"]])

    done = subprocess.run(
        ["sh", "configs/canary/run.sh"],
        cwd=tmp_path,
        env=environment(PATH=path, COLUMNS="200"),
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    serving = tmp_path / "serving"
    assert pq.read_table(serving / "train.parquet")["listing"][0].as_py() == "1000"
    assert re.search(r" 1 .*stable.*epochs: 5\b.*\n.* 2 .*canary.*epochs: 20", done.stdout)
    assert ServingEntries.read(str(serving / "dear")).labels["stable"] == 2
    assert "dear-features" not in (serving / "models.config").read_text()
    serve = tf.saved_model.load(str(serving / "dear/2")).signatures["serving_default"]
    built = tf.constant([1983, 2016], tf.int64)
    dear = serve(district=["Old Town", "Harbour"], area_m2=[39.3, 80.4], built=built)["dear"]
    assert dear.numpy().round().tolist() == [[0], [1]]  # The first two rows of the data.
