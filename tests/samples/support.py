import numpy as np
import pytest

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.feeds import read_batches
from export_pipeline.transforms.samples.specs import InputSpec


def spec(dtype, *shape):
    return InputSpec(np.dtype(dtype), shape)


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(path, inputs, label=None, **options):
    """Every batch joined, as lists; the labels are under "label"."""
    batches = list(read_batches(path, inputs, label, **options))
    for batch in batches:
        assert {n: a.dtype for n, a in batch.inputs.items()} == {
            n: s.dtype for n, s in inputs.items()
        }
    columns = {name: [row for b in batches for row in b.inputs[name].tolist()] for name in inputs}
    return columns | ({"label": [y for b in batches for y in b.labels.tolist()]} if label else {})


def refusal(path, inputs, label=None, **options):
    with pytest.raises(ExportError) as raised:
        read(path, inputs, label, **options)
    assert str(path) in str(raised.value)
    return str(raised.value)
