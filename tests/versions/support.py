"""Small stand-ins for models, and a look at a store that does not go through the store."""

import multiprocessing
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from export_pipeline import storage
from export_pipeline.storage.schemes import backend_for
from export_pipeline.versions import Manifest, VersionStore

MANIFEST = "assets.extra/export.json"
DATA = "variables/variables.data-00000-of-00001"


def model_files(label):
    return {
        "saved_model.pb": f"graph of {label}".encode(),
        "variables/variables.index": f"index of {label}".encode(),
        DATA: f"weights of {label}".encode(),
    }


def labelled(**labels):
    return " ".join(f'version_labels {{ key: "{k}" value: {n} }}' for k, n in labels.items())


def pinned(*numbers):
    return f"model_version_policy {{ specific {{ versions: {list(numbers)} }} }}"


@dataclass
class Site:
    model_dir: str
    scratch: Path

    @property
    def store(self):
        return VersionStore(self.model_dir)

    @property
    def backend(self):
        return backend_for(self.model_dir)

    def folder(self, files):
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder

    def publish(self, label, *, export_id=None, number=None, files=None, if_live="any", **manifest):
        manifest = Manifest(**{"key": label, "source_key": label} | manifest)
        folder = self.folder(files or model_files(label))
        return self.store.publish(folder, manifest, export_id or label, number, if_live=if_live)

    def publish_each(self, labels):
        return [self.publish(label).number for label in labels]

    def write(self, name, data):
        storage.write_bytes(f"{self.model_dir}/{name}", data)

    def write_foreign(self, name):
        for file, data in model_files(name).items():
            self.write(f"{name}/{file}", data)

    @property
    def config(self):
        return f"{self.model_dir.rpartition('/')[0]}/models.config"

    def configure(self, rest, *, name="model", base_path=None):
        """Writes a models.config with one entry."""
        entry = f'name: "{name}" base_path: "{base_path or self.model_dir}" {rest}'
        storage.write_bytes(self.config, f"model_config_list {{ config {{ {entry} }} }}".encode())

    def delete(self, name):
        self.backend.delete(f"{self.model_dir}/{name}")

    def delete_version(self, name):
        storage.remove_tree(f"{self.model_dir}/{name}")

    def read(self, folder):
        path = f"{self.model_dir}/{folder}"
        return {name: storage.read_bytes(f"{path}/{name}") for name in self.backend.files(path)}

    def model_in(self, number):
        return {name: data for name, data in self.read(number).items() if name != MANIFEST}

    def numbers(self):
        """What a server takes for versions."""
        return sorted(int(name) for name in self.backend.children(self.model_dir) if name.isdigit())

    def leftovers(self):
        found = self.backend.children(f"{self.model_dir}/.export-pipeline/work")
        if not storage.is_remote(self.model_dir):
            found += [path.name for path in Path(self.model_dir).parent.glob(".*")]
        return found


def start(function, *args):
    """Calls a function in a real process, with this test's environment."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.versions.test_crashes", "export_pipeline.storage.s3", "export_pipeline.storage.gcs"]
    )
    process = context.Process(target=_call, args=(dict(os.environ), function, args), daemon=True)
    process.start()
    return process


def _call(environment, function, args):
    os.environ.clear()
    os.environ.update(environment)
    function(*args)


def exit_code(process):
    process.join(300)
    return process.exitcode
