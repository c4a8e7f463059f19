"""Puts the launcher's files in staging, for workers that do not share its disk."""

import tempfile
import uuid
import zipfile
from dataclasses import replace
from pathlib import Path

from export_pipeline import storage
from export_pipeline.config.fields import FunctionName
from export_pipeline.pipeline.publishing import with_changed_inputs
from export_pipeline.pipeline.worker_files import UPLOADED
from export_pipeline.plan.job import Job, UploadedFiles
from export_pipeline.reads.imports import importable
from export_pipeline.reads.record import module_file
from export_pipeline.storage.parallel import in_parallel
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.redaction import texts_in
from export_pipeline.transforms.user_code.functions import is_users


class Uploader:
    """Uploads each file, and each set of modules, once for a run."""

    def __init__(self, staging: str) -> None:
        self._staging = staging
        self._files: set[Path] = set()
        self._archives: dict[tuple[Path, ...], str] = {}

    def upload(self, job: Job) -> Job:
        assert job.inputs
        files = job.inputs.local_files(job.inputs.records)
        listed = job.inputs.local_files(job.settings.depends_on or ())
        uploaded = UploadedFiles(tuple(map(str, files)))
        try:
            in_parallel(self._upload_file, files)
            if found := _builder_and_root(job):
                builder, root = found
                starts = [builder, *(file for file in listed if file.suffix == ".py")]
                modules = tuple(importable(starts, root, texts_in(job.settings.args)))
                uploaded = UploadedFiles(uploaded.files, self._upload_code(modules), (str(root),))
            return replace(with_changed_inputs(job), uploaded=uploaded)
        except (ExportError, OSError) as error:
            return job.failing(error)

    def _upload_file(self, file: Path) -> None:
        if file not in self._files:
            storage.upload(file, f"{self._staging}/{UPLOADED}{file}")
            self._files.add(file)

    def _upload_code(self, modules: tuple[Path, ...]) -> str:
        """Returns the location of their archive."""
        if modules not in self._archives:
            location = storage.join(self._staging, "code", f"{uuid.uuid4().hex}.zip")
            with tempfile.NamedTemporaryFile() as file:
                with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
                    for module in modules:
                        archive.write(module)
                file.flush()
                storage.upload(Path(file.name), location)
            self._archives[modules] = location
        return self._archives[modules]


def _builder_and_root(job: Job) -> tuple[Path, Path] | None:
    """Its file, and the folder from which its imports start. An installed one has none to send."""
    builder = job.settings.source
    if not isinstance(builder, FunctionName) or storage.is_remote(builder.module):
        return None
    if builder.is_file:
        root = Path(builder.module).parent
        while (root / "__init__.py").is_file() and root != root.parent:
            root = root.parent
        return Path(builder.module), root
    file = module_file(builder.module, job.run_options.import_path)
    if file is None or not is_users(str(file)):
        return None
    return file, file.parents[builder.module.count(".") + (file.name == "__init__.py")]
