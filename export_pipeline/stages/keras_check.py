"""The part of the gate that needs a Keras model alive, and so runs in the trace stage."""

import functools
from collections.abc import Mapping, Sequence

from export_pipeline.config.settings import Settings
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.live.snapshot import captured_by, preserving
from export_pipeline.transforms.precision.detect import precision_of
from export_pipeline.transforms.runtime.call import Call
from export_pipeline.transforms.runtime.effects import changes_state, random_outputs
from export_pipeline.transforms.tracing import keras_guess
from export_pipeline.transforms.tracing.keras_check import KerasCheck
from export_pipeline.transforms.tracing.save import Traced


def check_keras_models(settings: Settings, traced: Traced, calls: Sequence[Call]) -> None:
    """Raises `Refused` if one differs from its `predict`. `calls` are some that it has answered."""
    precision = precision_of(traced.model)
    limits = Limits.of(settings, precision, precision).for_tracing(precision)
    for name, signature in traced.functions.items():
        accepted = next((call.inputs for call in calls if call.signature == name), None)
        if not signature.keras:
            continue
        state = captured_by([signature.concrete]) if changes_state(traced.model, name) else []
        undoing = functools.partial(preserving, state)
        check = KerasCheck(name, signature, limits, random_outputs(traced.model, name), undoing)
        if accepted:
            check.hold_to_predict(accepted)
        if not signature.keras.is_guessed:
            continue
        samples = None if settings.preprocess else settings.samples
        file = samples.get(name) if isinstance(samples, Mapping) else samples
        fits = file and keras_guess.check_on_samples(check, file, settings.label, settings.encoding)
        if accepted and not fits:
            keras_guess.check_on_large_ids(check, accepted)
