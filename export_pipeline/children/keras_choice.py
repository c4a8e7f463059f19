"""Lets users' code choose Keras 2, although TensorFlow was imported before that code ran.

A script sets `TF_USE_LEGACY_KERAS` and then imports TensorFlow, which reads the variable to decide
where `tensorflow.keras` comes from. Here the decision waits until that package is first imported.
Only the user decides: tf.Transform, which would set the variable if it were unset, finds it set.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path


def reopen_keras_choice() -> None:
    sys.meta_path.insert(0, _LegacyKerasFinder())


class _LegacyKerasFinder:
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name == "tensorflow_transform.keras_lib":
            os.environ.setdefault("TF_USE_LEGACY_KERAS", "0")
        wanted = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
        if name != "tensorflow.keras" or not wanted:
            return None
        legacy = importlib.util.find_spec("tf_keras")
        if legacy is None or legacy.origin is None:
            return None
        home = Path(legacy.origin).parent / "api" / "_v2"
        return importlib.machinery.PathFinder.find_spec(name, [str(home)])
