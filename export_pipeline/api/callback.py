"""`Publish`, the Keras callback."""

import inspect
import tempfile
import traceback
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import keras

from export_pipeline import storage
from export_pipeline.api.commands import export
from export_pipeline.api.keys import check_keys, check_paths
from export_pipeline.plan.result import Result
from export_pipeline.storage.locations import AnyLocation
from export_pipeline.transforms.compat.keras_types import is_keras
from export_pipeline.transforms.errors import ExportError, brief


class Publish(keras.callbacks.Callback):
    """Calls `export(model, model_dir, **settings)` when training ends, in Keras 3 or Keras 2.

    It runs after the other callbacks, so it publishes the weights that `EarlyStopping` restored.
    If the export fails, the weights are saved beside `model_dir` before the error is raised.

    Attributes:
        result: what `export` returned.
        saved_weights: the file for `model.load_weights`, after a failure.
    """

    def __init__(self, model_dir: AnyLocation, **settings: Any) -> None:
        super().__init__()
        keys = settings.keys() - inspect.signature(export).parameters.keys()
        check_keys({key: settings[key] for key in keys})  # Now, and not after hours of training.
        check_paths(model_dir=model_dir, report=settings.get("report") or "")
        self._model_dir, self._settings = model_dir, settings
        self.result: Result | None = None
        self.saved_weights: str | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        """Moves to the end of the list that calls it. Keras shows a callback no other way to it."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code.co_name == "on_train_begin":
                owner: Any = frame.f_locals.get("self")
                if is_keras(owner, "CallbackList"):
                    owner.callbacks = sorted(owner.callbacks, key=lambda c: isinstance(c, Publish))
                    return

    def on_train_end(self, logs: Any = None) -> None:
        try:
            self.result = export(self.model, self._model_dir, **self._settings)
        except ExportError as error:
            error.args = (f"{error}\n{self._save_weights()}",)
            raise
        except BaseException as error:
            error.add_note(self._save_weights())
            raise

    def _save_weights(self) -> str:
        """Returns a sentence that says where they are."""
        name = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}.weights.h5"
        problems = []
        for folder in self._places_for_weights():
            try:
                self._write_weights(location := storage.join(folder, name))
            except (OSError, ValueError) as error:
                problems.append(brief(error))
            else:
                self.saved_weights = location
                return f"The trained weights are safe, for `model.load_weights`, in {location}"
        return f"The trained weights could not be saved either: {problems[0]}"

    def _write_weights(self, location: str) -> None:
        if storage.is_remote(location):
            with tempfile.TemporaryDirectory() as scratch:
                self._write_weights(file := storage.join(scratch, Path(location).name))
                storage.upload(Path(file), location)
        else:
            Path(location).parent.mkdir(parents=True, exist_ok=True)
            self.model.save_weights(location)

    def _places_for_weights(self) -> Iterator[str]:
        """Not within `model_dir`: a server that finds it without a version unloads the model."""
        yield f"{storage.absolute(self._model_dir)}-unpublished"
        yield str(Path("unpublished").absolute())
        yield str(Path(tempfile.mkdtemp(prefix="unpublished-")).resolve())

    def _implements_train_batch_hooks(self) -> bool:
        return False  # Keras 2 asks each callback.

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks
