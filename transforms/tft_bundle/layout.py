"""The folders of a tf.Transform output."""

import shutil
from pathlib import Path

from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.savedmodel.paths import forget_folders
from export_pipeline.transforms.savedmodel.writing import copy_folder
from export_pipeline.transforms.sources.transform_output import METADATA, TRANSFORM_FN

ANALYSIS_NOTES = "analysis.json"
"""Our addition: the function, the data and the number of rows."""


def copy_output(saved_model: Path, target: Path) -> None:
    """Lays out in `target` what `tft.TFTransformOutput` reads."""
    parts = {TRANSFORM_FN: saved_model}
    if saved_model.name == TRANSFORM_FN:
        parts |= {name: saved_model.with_name(name) for name in METADATA}
    for name, folder in parts.items():
        copy_folder(folder, target / name)
    function = SavedModel(target / TRANSFORM_FN)
    forget_folders(function)
    function.file.unlink()
    (function.folder / "fingerprint.pb").unlink(missing_ok=True)
    shutil.rmtree(function.folder / "debug", ignore_errors=True)
    function.file.with_suffix(".pb").write_bytes(
        function.proto.SerializeToString(deterministic=True)
    )
