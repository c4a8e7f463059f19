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

VARIABLE = "TF_USE_LEGACY_KERAS"


def environment_for_child() -> dict[str, str]:
    """Our environment, but for the choice that an import of tf.Transform has made in it."""
    environment = dict(os.environ)
    if "tensorflow_transform" in sys.modules:
        import psutil

        if VARIABLE not in psutil.Process().environ():  # As it was when the process began.
            environment.pop(VARIABLE, None)
    return environment


def reopen_keras_choice() -> None:
    sys.meta_path.insert(0, _LegacyKerasFinder())


class _LegacyKerasFinder:
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name == "tensorflow_transform.keras_lib":
            os.environ.setdefault(VARIABLE, "0")
        wanted = os.environ.get(VARIABLE) in ("1", "true", "True")
        if name != "tensorflow.keras" or not wanted:
            return None
        legacy = importlib.util.find_spec("tf_keras")
        if legacy is None or legacy.origin is None:
            return None
        home = Path(legacy.origin).parent / "api" / "_v2"
        return importlib.machinery.PathFinder.find_spec(name, [str(home)])
