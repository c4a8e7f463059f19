"""The one sentence that matters, out of the tracebacks that a failed Beam pipeline raises."""

import re

_RAISED = re.compile(r"^[\w.]*(?:Error|Exception): (.+(?:\n(?!\s*File \"|Traceback).+)*)", re.M)
_NOISE = re.compile(r"\[while running '.*?'\]|\[\[\{\{.*?\}\}\]\]|\[Op:.*?\]|\{\{.*?\}\}")
_LONGEST = 600


def root_cause(error: BaseException) -> str:
    """Python prints a chain of exceptions from its start, so the first one is the cause."""
    text = str(error)
    # TensorFlow puts its own complaint last, below the stack that made the op.
    if op_failure := re.search(r"^(.+)\n\s*\[\[\{\{node ", text, re.M):
        text = op_failure[1]
    elif raised := _RAISED.search(text):
        text = raised[1]
    return " ".join(_NOISE.sub("", text).split())[:_LONGEST] or type(error).__name__
