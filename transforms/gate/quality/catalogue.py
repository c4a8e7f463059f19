"""The metrics that `quality` can name. Importing this imports neither NumPy nor TensorFlow."""

from dataclasses import dataclass
from typing import Literal

Task = Literal["classification", "regression", "ranking"]


@dataclass(frozen=True)
class Metric:
    task: Task
    is_share: bool
    """It runs from 0 to 1, and higher is better. The others are errors, and lower is better."""


METRICS = {
    "accuracy": Metric("classification", is_share=True),
    "flag_accuracy": Metric("classification", is_share=True),
    "auc": Metric("classification", is_share=True),
    "precision": Metric("classification", is_share=True),
    "recall": Metric("classification", is_share=True),
    "log_loss": Metric("classification", is_share=False),
    "mae": Metric("regression", is_share=False),
    "rmse": Metric("regression", is_share=False),
    "hit_rate": Metric("ranking", is_share=True),
}

MAIN_METRIC: dict[Task, str] = {
    "classification": "accuracy",
    "regression": "mae",
    "ranking": "hit_rate",
}
"""What is judged where no limit is set."""
