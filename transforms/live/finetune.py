"""A short training run that stops when it no longer helps, and keeps the best weights."""

import collections
import dataclasses
import itertools
import math
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from export_pipeline.transforms.compat.keras_types import is_keras
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.live import optimizers
from export_pipeline.transforms.live.compare import paired_leaves
from export_pipeline.transforms.live.objective import Objective
from export_pipeline.transforms.live.summaries import Summaries, classification_figures
from export_pipeline.transforms.progress import Progress

Batch = tuple[Any, Any]


@dataclass(frozen=True)
class Training:
    """The settings of `finetune`."""

    loss: str | Callable[[Any, Any], Any]
    """The name of a Keras loss, or a function of labels and outputs."""
    from_logits: bool | None = None
    """For a named cross-entropy. By default, judged from the first outputs."""
    optimizer: Any = "adam"
    learning_rate: float = 0.001
    """For an optimizer that is given by name."""
    l2: float = 0.0
    """Adds l2 * sum(w ** 2) over the trained weights to the loss."""
    steps: int = 1000
    window: int = 10
    patience: int = 50
    min_delta: float = 0.0
    variables: Sequence[Any] | None = None
    """What to train. By default, all that is trainable."""
    log_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        lowest = {"steps": 1, "window": 1, "patience": 1, "l2": 0, "min_delta": 0}
        for name, bound in lowest.items():
            if not bound <= getattr(self, name) < math.inf:
                raise ExportError(f"{name} must be {bound} or more, not {getattr(self, name)}.")


@dataclass(frozen=True)
class FinetuneResult:
    """What `finetune` did."""

    losses: list[float]
    """`losses[n]` is that of the weights after n steps, on the next batch."""
    best_step: int
    """After how many steps the weights that were kept came about. 0: training did not help."""
    initial_loss: float
    best_loss: float
    stopped_early: bool
    figures: dict[str, Any]
    """For a classifier: accuracy, precision, recall and confusion, on the first batches."""

    @property
    def steps(self) -> int:
        return len(self.losses) - 1


def finetune(model: Any, dataset: Iterable[Batch], **settings: Any) -> FinetuneResult:
    """Trains `model` in place on batches of (inputs, labels), repeating `dataset` as needed.

    The settings are the fields of `Training`; a compiled model supplies the `loss`. Training stops
    after `steps`, or once the mean of the last `window` losses has not fallen by more than
    `min_delta` for `patience` steps. The weights with the lowest such mean are kept.

    Raises:
        ExportError: a loss is not finite, or a setting is wrong. The weights are as they were.
    """
    training = _training(model, settings)
    batches = _Batches(dataset, min(training.window, training.steps))
    trainer = _Trainer(model, training, batches.first[0])
    original = trainer.snapshot()
    try:
        with Summaries(training.log_dir) as summaries:
            return _train(trainer, training, batches, summaries)
    except BaseException:
        trainer.restore(original)
        raise


def _training(model: Any, settings: dict[str, Any]) -> Training:
    if "max_steps" in settings:
        settings["steps"] = settings.pop("max_steps")
    known = [field.name for field in dataclasses.fields(Training)]
    if unknown := sorted(settings.keys() - set(known)):
        raise ExportError(f"finetune has no setting {unknown[0]!r}. It has {', '.join(known)}.")
    if settings.setdefault("loss", getattr(model, "loss", None)) is None:
        raise ExportError("finetune needs a loss, such as loss='mse'.")
    return Training(**settings)


class _Batches:
    """The dataset, again and again. A generator gives nothing the second time, and so ends it."""

    def __init__(self, dataset: Iterable[Batch], window: int) -> None:
        self._count = 0
        self.rest = self._repeated(dataset)
        self.first = list(itertools.islice(self.rest, window))
        self.distinct = self.first[: self._count or None]
        """The first batches, each once."""
        if not self.first:
            raise ExportError("The dataset is empty, so there is nothing to train on.")

    def _repeated(self, dataset: Iterable[Batch]) -> Iterator[Batch]:
        while True:
            count = 0
            for batch in dataset:
                if not isinstance(batch, tuple | list) or len(batch) != 2:
                    raise ExportError("Each batch of the dataset must be a pair: (inputs, labels).")
                count += 1
                yield tf.nest.map_structure(_tensor, tuple(batch))
            if not count:
                return
            self._count = count


def _tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return tf.constant(value, tf.float32 if value.dtype == np.float64 else None)


class _Trainer:
    def __init__(self, model: Any, training: Training, example: Batch) -> None:
        self._model, self._l2 = model, training.l2
        self._is_keras = is_keras(model, "Layer")
        with tf.GradientTape() as tape:
            outputs = self._call(example[0], training=False)
        self.objective = Objective(training.loss, training.from_logits, outputs)
        trainable = getattr(model, "trainable_variables", None) if self._is_keras else None
        self._variables = list(training.variables or trainable or tape.watched_variables())
        if not self._variables:
            raise ExportError("The model has no trainable variables, so there is nothing to tune.")
        held = [variable for _, variable, _ in paired_leaves(model, model)]
        self._state = list({optimizers.identity(v): v for v in held + self._variables}.values())
        self._optimizer = _optimizer(training)
        optimizers.build(self._optimizer, self._variables)
        self._find_gradients = tf.function(self._gradients, reduce_retracing=True)
        self.apply = tf.function(self._apply, reduce_retracing=True, autograph=False)

    def gradients(self, inputs: Any, labels: Any) -> tuple[tf.Tensor, Any, list[Any]]:
        try:
            return self._find_gradients(inputs, labels)
        except ValueError as error:
            if "without handle data" not in str(error):
                raise
        # TensorFlow differentiates a loaded model's loops, such as an LSTM's, only eagerly.
        self._find_gradients = self._gradients
        return self._gradients(inputs, labels)

    def snapshot(self) -> list[tf.Tensor]:
        # A variable copies its buffer before writing to one that a tensor shares.
        return [tf.convert_to_tensor(variable) for variable in self._state]

    def restore(self, snapshot: list[tf.Tensor]) -> None:
        for variable, value in zip(self._state, snapshot, strict=True):
            variable.assign(value)

    def figures(self, batches: list[Batch]) -> dict[str, Any]:
        classes = (self.objective.classes(y, self._call(x, False)) for x, y in batches)
        return classification_figures(classes)

    def loss(self, inputs: Any, labels: Any) -> tuple[tf.Tensor, Any]:
        outputs = self._call(inputs, training=True)
        terms = [self.objective(labels, outputs), *(self._model.losses if self._is_keras else ())]
        if self._l2:
            terms += [
                self._l2 * tf.reduce_sum(tf.square(tf.cast(v, tf.float32))) for v in self._variables
            ]
        return tf.add_n([tf.cast(term, tf.float32) for term in terms]), outputs

    def _call(self, inputs: Any, training: bool) -> Any:
        return self._model(inputs, training=training) if self._is_keras else self._model(inputs)

    @tf.autograph.experimental.do_not_convert
    def _apply(self, gradients: list[Any]) -> None:
        pairs = [(g, v) for g, v in zip(gradients, self._variables, strict=True) if g is not None]
        if not pairs:
            raise ExportError("No gradient reaches the weights. Train on scores, not on class ids.")
        self._optimizer.apply_gradients(pairs)

    def _gradients(self, inputs: Any, labels: Any) -> tuple[tf.Tensor, Any, list[Any]]:
        with tf.GradientTape() as tape:
            loss, outputs = self.loss(inputs, labels)
        return loss, outputs, tape.gradient(loss, self._variables)


def _optimizer(training: Training) -> Any:
    if not isinstance(training.optimizer, str):
        return optimizers.unwrapped(training.optimizer)
    config = {"learning_rate": training.learning_rate}
    try:
        return keras.optimizers.get({"class_name": training.optimizer, "config": config})
    except (TypeError, ValueError) as error:
        raise ExportError(
            f"There is no optimizer {training.optimizer!r}. Name one of Keras: adam, adamw, "
            "adagrad, rmsprop, sgd and so on."
        ) from error


def _train(
    trainer: _Trainer, training: Training, data: _Batches, summaries: Summaries
) -> FinetuneResult:
    first = data.first
    best, best_step, last_gain = trainer.snapshot(), 0, len(first)
    # The weights as they came are a candidate too, judged over a whole window like the others.
    initial = statistics.fmean(_finite(trainer.loss(*batch)[0], 0) for batch in first)
    trainer.restore(best)
    best_loss = to_beat = initial
    losses: list[float] = []
    recent: collections.deque[np.ndarray] = collections.deque(maxlen=len(data.distinct))
    progress = Progress("fine-tuning", training.steps)
    # Where the data runs out, the first batch judges the last step.
    batches = itertools.pairwise(itertools.chain(first, data.rest, first[:1], [None]))
    for step, (batch, following) in enumerate(batches):
        assert batch
        loss, outputs, gradients = trainer.gradients(*batch)
        losses.append(_finite(loss, step))
        recent.append(trainer.objective.classes(batch[1], outputs))
        summaries.write(step, {"loss": losses[-1]})
        if step >= len(first):
            mean = statistics.fmean(losses[-len(first) :])
            if mean < best_loss:
                best, best_step, best_loss = trainer.snapshot(), step, mean
            if mean < to_beat - training.min_delta:
                to_beat, last_gain = mean, step
            if step % len(first) == 0:
                summaries.write(step, classification_figures(recent))
        gave_up = step - last_gain >= training.patience
        if step == training.steps or following is None or gave_up:
            break
        trainer.apply(gradients)
        progress.advance()
    trainer.restore(best)
    stopped_early = gave_up and step < training.steps
    return FinetuneResult(
        losses, best_step, initial, best_loss, stopped_early, trainer.figures(data.distinct)
    )


def _finite(loss: tf.Tensor, step: int) -> float:
    if not math.isfinite(value := float(loss)):
        raise ExportError(
            f"The loss is not finite ({value}) after {step} steps of fine-tuning. Check the data "
            "for NaNs and for labels out of range, or lower the learning_rate."
        )
    return value
