import subprocess
import sys

import pytest

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.sources.checkpoint import checkpoints_in
from export_pipeline.transforms.sources.detect import detect

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
HDF5, ZIP = b"\x89HDF\r\n\x1a\n", b"PK\x03\x04"
MODEL = {"saved_model.pb": b"x", "variables/variables.index": b"x", "assets/deep/v.txt": b"x"}


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def under(folder, files=MODEL):
    return {f"{folder}/{name}": content for name, content in files.items()}


def checkpoint(prefix):
    return {f"{prefix}.index": b"x", f"{prefix}.data-00000-of-00001": b"x"}


@pytest.mark.parametrize(
    ("files", "given", "kind", "found", "count"),
    [
        (under("m") | {"m/fingerprint.pb": b"x"}, "m", "savedmodel", "m", 3),
        ({"m/saved_model.pbtxt": b"x"}, "m/saved_model.pbtxt", "savedmodel", "m", 1),
        (under("m/9") | under("m/010") | under("m/tmp-11"), "m", "savedmodel", "m/010", 3),
        ({"m/1/model.keras": ZIP}, "m", "keras", "m/1/model.keras", 1),
        (under("t/transform_fn") | {"t/metadata/schema.pbtxt": b""}, "t", "transform", "t", 4),
        ({"best.bin": HDF5}, "best.bin", "keras", "best.bin", 1),
        ({"k/config.json": b"{}", "k/model.weights.h5": HDF5}, "k", "keras", "k", 2),
        (checkpoint("c/ckpt-9") | checkpoint("c/ckpt-10"), "c", "checkpoint", "c/ckpt-10", 2),
        (
            checkpoint("a[1].ckpt") | {"a[1].ckpt.meta": b""},
            "a[1].ckpt.meta",
            "checkpoint",
            "a[1].ckpt",
            3,
        ),
    ],
)
def test_kinds_are_recognised_by_content(tmp_path, files, given, kind, found, count):
    lay_out(tmp_path, files)

    source = detect(tmp_path / given)

    assert (source.kind, source.path, len(source.files)) == (kind, tmp_path / found, count)


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        (under("model"), "modle", "does not exist. Did you mean .*model"),
        ({"m.h5": LFS}, "m.h5", "m.h5 is a Git LFS pointer"),
        (under("m") | {"m/assets/v.txt": LFS}, "m", "v.txt is a Git LFS pointer"),
        ({"m.keras": b""}, "m.keras", "is empty"),
        ({"m.keras": b"<html>"}, "m.keras", "neither a zip nor an HDF5"),
        ({"c/ckpt.data-00000-of-00001": b""}, "c", "ckpt.index is missing"),
        (under("m/1") | {"m/2/variables/x": b""}, "m", "m/2 .* saved_model.pb is missing"),
        ({"model.py": b""}, "model.py", "model.py:FUNCTION"),
        ({"m/best.h5": HDF5}, "m", "holds no model. Did you mean .*best.h5"),
    ],
)
def test_what_is_no_model_is_explained(tmp_path, files, given, message):
    lay_out(tmp_path, files)

    with pytest.raises(ExportError, match=message):
        detect(tmp_path / given)


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    lay_out(tmp_path, under("m") | {"elsewhere/w.txt": b"x"})
    (tmp_path / "m/assets/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "m/assets/again").symlink_to(tmp_path / "m/assets")

    assert [f.name for f in detect(tmp_path / "m").files if "assets" in f.parts] == [
        "v.txt",
        "w.txt",
    ]


@pytest.mark.parametrize(
    "names",
    [
        ("run2-9", "run1-10"),
        ("cp-0009.ckpt", "cp-0010.ckpt"),
        ("w.9-0.7", "w.10-0.3"),
        ("last", "best"),
    ],
)
def test_checkpoints_are_ordered_by_step_and_then_by_the_state_file(tmp_path, names):
    lay_out(tmp_path, checkpoint(names[0]) | checkpoint(names[1]))
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/old/place/best"\n')

    assert checkpoints_in(tmp_path) == [tmp_path / name for name in names]


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (["ckpt-9", "ckpt-6"], [9, 6]),
        (["/moved/ckpt-2", "/moved/ckpt-6"], [2, 6]),
        (["C:\\\\run\\\\ckpt-2", "\\143kpt-6"], [2, 6]),
        (["ckpt-6"], [1, 2, 6]),
        (["ckpt-5", "ckpt-6", "ckpt-7"], [6]),
        (["deleted-7"], [1, 2, 6, 9]),
    ],
)
def test_the_state_file_decides(tmp_path, listed, expected):
    for step in (1, 2, 6, 9):
        lay_out(tmp_path, checkpoint(f"ckpt-{step}"))
    lines = [f'all_model_checkpoint_paths: "{path}"\n' for path in listed]
    (tmp_path / "checkpoint").write_text(
        f'model_checkpoint_path: "{listed[-1]}"\n' + "".join(lines)
    )

    assert checkpoints_in(tmp_path) == [tmp_path / f"ckpt-{step}" for step in expected]
    assert detect(tmp_path / "checkpoint").path.name == f"ckpt-{expected[-1]}"


def test_planning_can_use_sources_without_tensorflow():
    code = (
        "import sys, export_pipeline.transforms.user_code.functions;"
        "from export_pipeline.transforms.sources import detect;"
        "sys.exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
