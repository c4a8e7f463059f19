"""The folders of a tf.Transform output."""

import shutil
from pathlib import Path

from export_pipeline.transforms.errors import ExportError

TRANSFORM_FN = "transform_fn"
ANALYSIS_NOTES = "analysis.json"
"""Our addition: the function, the data and the number of rows."""
_METADATA = ("transformed_metadata", "metadata")


def find_transform(path: Path) -> Path:
    """The SavedModel of a tf.Transform output, or of the newest in a folder of versions."""
    versions = [v for v in path.glob("[0-9]*") if v.name.isdigit()] if path.is_dir() else []
    newest = [max(versions, key=lambda version: int(version.name))] if versions else []
    for folder in (*(output / TRANSFORM_FN for output in (path, *newest)), path):
        if any((folder / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt")):
            return folder
    raise ExportError(
        f"{path} is not a tf.Transform output. Give `from` the folder that holds {TRANSFORM_FN}/."
    )


def copy_output(saved_model: Path, target: Path) -> None:
    """Lays out in `target` what `tft.TFTransformOutput` reads."""
    parts = {TRANSFORM_FN: saved_model}
    if saved_model.name == TRANSFORM_FN:
        parts |= {name: saved_model.with_name(name) for name in _METADATA}
    for name, folder in parts.items():
        for file in (path for path in folder.rglob("*") if path.is_file()):
            copy = target / name / file.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
