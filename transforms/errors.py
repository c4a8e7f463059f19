"""The errors that users are meant to read. Each message names the cause and the next step."""

import re
from typing import Any

from export_pipeline.transforms.redaction import may_quote_rows

_OP_FAILURE = re.compile(r"^(.+)\n\s*\[\[\{\{node ", re.M)
_RAISED = re.compile(r"^[\w.]*(?:Error|Exception): (.+(?:\n(?!\s*File \"|Traceback).+)*)", re.M)
_NOISE = re.compile(
    r"\[while running '.*?'\]|\[\[.*?\]\]+|\{\{.*?\}\}|\[Op:.*?\]|\d+ root error\(s\) found\."
)
_LONGEST_CAUSE = 600


class ExportError(ValueError):
    """An export failed or was refused. Shown without a traceback; the exit code is 1."""


class Refused(ExportError):
    """A check said no. `gate` has the gate's figures, where it got as far as measuring."""

    def __init__(self, message: str, gate: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.gate = gate


class UsageError(ExportError):
    """The command line or the config is wrong, and nothing was run. The exit code is 2."""


def rewritten(what: object) -> Refused:
    return Refused(
        f"{what} was written to during the export, so the result could mix old and new. Run "
        "again when it is complete, or export from a copy that nothing writes to."
    )


def brief(error: BaseException) -> str:
    """The cause of an error from TensorFlow, Keras, Beam or gRPC: one line, and no stack trace."""
    details = getattr(error, "details", None)  # gRPC's errors
    text = str(details() if callable(details) else error)
    if "most recent call last" in text and (failure := _OP_FAILURE.search(text)):
        text = failure[1]  # TensorFlow puts its complaint below the stack that made the op.
    elif "Detected at node" in text:
        text = text.rpartition("\n\n")[2]
    elif raised := _RAISED.search(text):
        text = raised[1]  # Python prints a chain of exceptions from its start.
    # Keras wraps an error once for each level of the model, each time with the whole config.
    text = text.rpartition("Exception encountered: ")[2]
    text = " ".join(_NOISE.sub(" ", text).split())[:_LONGEST_CAUSE]
    return may_quote_rows(text) or type(error).__name__
