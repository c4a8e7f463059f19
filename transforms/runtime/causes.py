"""Tells the complaints that lie with a model from those that other inputs might mend."""

import re

from export_pipeline.transforms.errors import Refused

_CAUSES = {
    r"must feed a value for placeholder": (
        "Its graph needs a value that the signature does not take. Save it again with that "
        "placeholder among the inputs, or with a default."
    ),
    r"Could not find variable|uninitialized (value|variable)|Table not initialized": (
        "The model was saved without a part of its state. Save it again with every variable and "
        "table tracked, or export it from a builder."
    ),
    r"No (registered '\w+' )?OpKernel|Cast \w+ to \w+ is not supported|only supports N|"
    r"(implementation|Pool\w*) .{0,40}(not (yet )?support|only support|supports exactly)": (
        "A CPU cannot run one of its ops in that form. Write that step with other ops."
    ),
}


def refuse_if_unanswerable(signature: str, complaint: object) -> None:
    """Raises if `complaint` shows that the signature would fail on samples too."""
    for pattern, cause in _CAUSES.items():
        if re.search(pattern, str(complaint)):
            raise Refused(
                f"No server could answer {signature} ({complaint}). {cause} If it is not needed, "
                "leave it out of `signatures`."
            )
