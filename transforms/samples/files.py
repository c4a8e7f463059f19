"""A location of rows, as planning resolved it. It imports neither NumPy nor TensorFlow."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

IMAGES_SIGNATURE, IMAGE_BYTES, CLASS_NAME = "serving_images", "image_bytes", "class_name"

_NO_ROWS = re.compile(
    r"\..*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini"
    r"|_SUCCESS|_(common_)?metadata|_(started|committed)_\d+",
    re.IGNORECASE,
)


class SampleFiles(str):
    """A file, a folder or a glob. It brings its exact files to wherever rows meet inputs."""

    files: tuple[Path, ...]
    images: Mapping[str, Any]
    """The fields of the `Recipe` that makes pixels of images."""
    class_names: str | None

    def __new__(
        cls,
        location: object,
        files: Sequence[Path] = (),
        images: Mapping[str, Any] | None = None,
        class_names: str | None = None,
    ) -> Self:
        self = super().__new__(cls, location)
        self.files, self.images = tuple(files) or (Path(self),), images or {}
        self.class_names = class_names
        return self


def is_passed_over(name: str) -> bool:
    """Whether a path inside a folder of rows is hidden, or a marker such as Spark's _SUCCESS."""
    return any(map(_NO_ROWS.fullmatch, name.split("/")))
