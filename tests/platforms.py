"""What cannot be installed everywhere. Where it can, a test that lacks it fails."""

import platform
import sys

import pytest

HAS_TF_TRANSFORM = (sys.platform, platform.machine()) in {("linux", "x86_64"), ("darwin", "arm64")}
NO_TF_TRANSFORM = "tf.Transform cannot be installed on this platform"


def needs_tf_transform():
    if not HAS_TF_TRANSFORM:
        pytest.skip(NO_TF_TRANSFORM)
