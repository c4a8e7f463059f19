"""Feeds whole arrays to the scorers, a batch at a time."""

import numpy as np

from export_pipeline.transforms.gate.accuracy import Labelled
from export_pipeline.transforms.runtime.call import Call


def labelled(labels, source, result=None, declared=None, batch=32):
    """An answer is an array, which is the output `y`, or a dict of them."""
    found = Labelled(declared)
    answers = [
        one if isinstance(one, dict) else {"y": one}
        for one in (source, source if result is None else result)
    ]
    for start in range(0, len(labels), batch):
        rows = slice(start, start + batch)
        parts = ({name: np.asarray(a)[rows] for name, a in one.items()} for one in answers)
        found.add(Call("serve", {}, np.asarray(labels)[rows]), *parts)
    return found


def values(found):
    return {metric: one["result"] for metric, one in found.quality().items()}
