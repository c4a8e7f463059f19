"""Each way to read something, and the change that must then be noticed."""

import os
import shutil
import sys

import pytest
import tensorflow as tf

from export_pipeline.config.fields import FunctionName
from export_pipeline.reads.record import digests, first_changed, quick_state, state
from export_pipeline.reads.watch import Watch
from export_pipeline.transforms.errors import Refused
from export_pipeline.transforms.user_code import functions
from tests.pipeline.project import write

HEAD = """
import glob, importlib.util, os, sys, tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import h5py, numpy as np, tensorflow as tf
HERE = Path(__file__).parent
GAIN, FLAG, PARTS = str(HERE / "gain.txt"), str(HERE / "flag"), str(HERE / "parts")
def attempt(action):
    try:
        action()
    except (ImportError, OSError):
        pass
def build():
    """
FILES = {
    "gain.txt": "2",
    "parts/1.txt": "1",
    "other/1.txt": "7",
    "lib/extra.py": "K = 1",
    "first/keep": "",
    "space/inner.py": "K = 1",
}
TABLE = (
    "tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(GAIN, 'string', -2, 'int64', -1), 0)"
)
MODULES = ("b", "local", "extra", "tabnanny", "space", "space.inner", "space.more")
EDIT, FLAG, PART = {"gain.txt": "3"}, {"flag": ""}, {"parts/2.txt": ""}

WAYS = {
    "open(GAIN).read()": EDIT,
    "open('gain.txt').read()": EDIT,
    "list(ThreadPoolExecutor().map(np.loadtxt, [GAIN]))": EDIT,
    "tf.io.gfile.GFile(GAIN).read()": EDIT,
    "tf.io.read_file(GAIN)": EDIT,
    "tf.io.read_file(tf.strings.join([str(HERE), '/gain.txt']))": EDIT,
    "tf.function(lambda: tf.io.read_file(GAIN))()": EDIT,
    "list(tf.data.TextLineDataset([GAIN]))": EDIT,
    "attempt(lambda: h5py.File(GAIN))": EDIT,
    TABLE: EDIT,
    "attempt(lambda: open(FLAG))": FLAG,
    "os.path.exists(FLAG)": FLAG,
    "Path(FLAG).is_file()": FLAG,
    "glob.glob(FLAG)": FLAG,
    "tf.io.gfile.exists(FLAG)": FLAG,
    "os.listdir(PARTS)": PART,
    "list(os.walk(PARTS))": PART,
    "glob.glob(PARTS + '/*.txt')": PART,
    "list(HERE.rglob('*.txt'))": PART,
    "tf.io.gfile.glob(PARTS + '/*.txt')": PART,
    "tf.io.gfile.listdir(PARTS)": PART,
    "tf.io.matching_files(PARTS + '/*')": PART,
    "attempt(lambda: __import__('local'))": {"local.py": ""},
    "importlib.util.find_spec('local')": {"local/__init__.py": ""},
    "attempt(lambda: __import__('space.more'))": {"space/more.py": ""},
    "import tabnanny": {"tabnanny.py": ""},
    "sys.path += [str(HERE / 'first'), 'lib']; import extra": {"first/extra.py": ""},
}


class Project:
    def __init__(self, folder, line):
        self.folder = write(folder, FILES | {"b.py": HEAD + line})
        self.function = FunctionName(f"{folder}/b.py:build")

    def call(self, state_of=state):
        """Leaves this process as it was, as a child would."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(sys, "meta_path", list(sys.meta_path))
            patch.setattr(sys, "path_importer_cache", {})
            patch.setattr(functions, "_files_run", set())
            with (watch := Watch(self.function, None, state_of)).watching():
                functions.call_builder(self.function, {})
            try:
                self.reads = watch.reads()
            finally:
                for name in MODULES:
                    sys.modules.pop(name, None)
        return digests(self.reads)

    def changed(self):
        return first_changed(self.reads, self.function, ())


@pytest.fixture
def project(tmp_path, monkeypatch):
    def make(line):
        made = Project(tmp_path / "project", line)
        monkeypatch.chdir(made.folder)
        return made

    return make


@pytest.mark.parametrize("line", WAYS)
def test_a_change_is_noticed_and_another_file_is_none(project, line):
    made = project(line)
    before = made.call()
    write(made.folder, {"notes.md": ""})
    assert made.changed() is None
    write(made.folder, WAYS[line])
    assert made.changed()
    assert made.call() != before


@pytest.mark.parametrize("path", ["HERE / 'now'", "(HERE / 'now').resolve()"])
def test_a_link_that_is_pointed_elsewhere(project, path):
    made = project(f"({path} / '1.txt').read_text()")
    (link := made.folder / "now").symlink_to("parts")
    made.call()
    assert made.changed() is None
    link.unlink()
    link.symlink_to("other")
    assert made.changed() == "1.txt"


def test_another_search_path_or_working_folder(project, monkeypatch):
    made = project("import extra; open('gain.txt')")
    monkeypatch.setattr(sys, "path", [str(made.folder / "lib"), *sys.path])
    made.call()
    write(made.folder, {"first/extra.py": "K = 2", "first/gain.txt": "5"})
    assert made.changed() is None
    sys.path.insert(0, str(made.folder / "first"))
    assert made.changed() == "import extra"
    sys.path.pop(0)
    monkeypatch.chdir("first")
    assert made.changed() == "gain.txt"


def test_a_checkpoint(project):
    made = project("tf.train.Checkpoint(w=tf.Variable(0.0)).read(str(HERE / 'ckpt'))")
    tf.train.Checkpoint(w=tf.Variable(1.0)).write("ckpt")
    made.call()
    tf.train.Checkpoint(w=tf.Variable(2.0)).write("ckpt")
    assert made.changed() == "ckpt.index"


def test_what_the_function_writes_is_no_input(project):
    made = project(
        "tmp = tempfile.mkdtemp(); state = tf.train.Checkpoint(w=tf.Variable(np.random.rand())); "
        "state.read(state.write(tmp + '/c')); state.read(state.write('kept/c')); "
        "os.makedirs('logs', exist_ok=True); open('logs/l', 'a').write('x'); open('logs/l').read()"
        "; file = h5py.File('w.h5', mode='w'); file['w'] = np.random.rand(); file.close()"
    )
    before = made.call()
    assert made.changed() is None
    assert made.call() == before


@pytest.mark.parametrize("state_of", [state, quick_state])
def test_a_file_that_another_process_rewrites_meanwhile_is_refused(project, state_of):
    with pytest.raises(Refused, match=r"gain\.txt was written to"):
        project("open(GAIN).read(); os.system('echo 3 > gain.txt')").call(state_of)
    project("open(GAIN).read(); os.system('touch gain.txt')").call(state_of)
    project(
        "os.system('echo 1 > checkpoint'); open('checkpoint'); os.system('echo 2 > checkpoint')"
    ).call(state_of)


def test_a_moved_project_needs_no_absolute_path(project, monkeypatch):
    made = project("open(GAIN); os.listdir(PARTS); import space.inner")
    before = made.call()
    old, moved = made.folder, shutil.move(made.folder, made.folder.with_name("moved"))
    monkeypatch.chdir(os.sep)
    made.function = FunctionName(f"{moved}/b.py:build")
    for read in made.reads:
        read["path"] = read["path"].replace(str(old), "nowhere")
    assert made.changed() is None
    write(moved, EDIT)
    assert made.changed() == "gain.txt"
    write(moved, FILES)
    assert made.call() == before


@pytest.mark.parametrize(
    "line", ["os.getenv('GAIN')", "tf.function(lambda: os.environ.get('GAIN'))()"]
)
def test_a_variable_that_the_function_asks_for_counts(project, monkeypatch, line):
    made = project(line)
    made.call()
    assert [read["path"] for read in made.reads if read.get("kind") == "environment"] == ["GAIN"]
    assert made.changed() is None
    monkeypatch.setenv("GAIN", "3")
    assert made.changed() == "$GAIN"
