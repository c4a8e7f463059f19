"""What an output is, which decides how it is judged."""

from typing import Literal

Kind = Literal["logits", "probabilities", "multilabel", "values", "embedding", "ranking", "ids"]
