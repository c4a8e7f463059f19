"""Puts the launcher's files in staging, for workers that do not share its disk."""

import os
import tempfile
import uuid
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from export_pipeline import storage
from export_pipeline.config.fields import FunctionName
from export_pipeline.pipeline.publishing import with_changed_inputs
from export_pipeline.pipeline.worker_files import UPLOADED
from export_pipeline.plan.job import Job, UploadedFiles
from export_pipeline.reads.record import module_file
from export_pipeline.storage.parallel import in_parallel
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.user_code.functions import is_users

MOST_MODULES = 10_000


class Uploader:
    """Uploads each file, and each folder of code, once for a run."""

    def __init__(self, staging: str) -> None:
        self._staging = staging
        self._files: set[Path] = set()
        self._archives: dict[Path, str] = {}

    def upload(self, job: Job) -> Job:
        try:
            assert job.inputs
            files = job.inputs.local_files()
            in_parallel(self._upload_file, [file for file in files if file not in self._files])
            root = _code_root(job)
            if root and root not in self._archives:
                self._archives[root] = self._archive(root)
        except (ExportError, OSError) as error:
            return job.failing(error)
        code, import_path = (self._archives[root], (str(root),)) if root else (None, ())
        uploaded = UploadedFiles(tuple(map(str, files)), code, import_path)
        return replace(with_changed_inputs(job), uploaded=uploaded)

    def _upload_file(self, file: Path) -> None:
        storage.upload(file, f"{self._staging}/{UPLOADED}{file}")
        self._files.add(file)

    def _archive(self, root: Path) -> str:
        location = storage.join(self._staging, "code", f"{uuid.uuid4().hex}.zip")
        with tempfile.NamedTemporaryFile() as file:
            with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
                for count, module in enumerate(_modules_under(root), 1):
                    if count > MOST_MODULES:
                        raise ExportError(
                            f"{root} holds over {MOST_MODULES} Python files, too many to send to "
                            "the workers. Give the builder a folder of its own."
                        )
                    archive.write(module)
            file.flush()
            storage.upload(Path(file.name), location)
        return location


def _code_root(job: Job) -> Path | None:
    """The folder from which a builder's imports start. An installed builder has none to send."""
    builder = job.settings.source
    if not isinstance(builder, FunctionName) or storage.is_remote(builder.module):
        return None
    if builder.is_file:
        root = Path(builder.module).parent
        while (root / "__init__.py").is_file() and root != root.parent:
            root = root.parent
        return root
    file = module_file(builder.module, job.run_options.import_path)
    if file is None or not is_users(str(file)):
        return None
    return file.parents[builder.module.count(".") + (file.name == "__init__.py")]


def _modules_under(root: Path) -> Iterator[Path]:
    """Python files only, and none from hidden folders or virtual environments."""
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".") and not Path(folder, name, "pyvenv.cfg").exists()
        ]
        yield from filter(Path.is_file, (Path(folder, n) for n in names if n.endswith(".py")))
