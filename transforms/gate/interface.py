"""What clients rely on: the names, dtypes and shapes in each signature."""

from collections.abc import Iterator, Mapping

from export_pipeline.transforms.samples.specs import shape_text
from export_pipeline.transforms.savedmodel.endpoints import Endpoint, endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel


def interface_changes(
    source: SavedModel, result: SavedModel, signatures: Mapping[str, str]
) -> Iterator[str]:
    """A sentence for each difference. `signatures` maps the result's names to the source's."""
    if result.signatures.keys() != signatures.keys():
        yield f"The result has the signatures {list(result.signatures)}, not {sorted(signatures)}."
        return
    for name, old_name in signatures.items():
        for side in ("inputs", "outputs"):
            old = endpoints(getattr(source.signatures[old_name], side))
            new = endpoints(getattr(result.signatures[name], side))
            if old.keys() != new.keys():
                yield f"{name} has the {side} {list(new)}, not {list(old)}."
                continue
            for key in old:
                # An output's declared shape is only what was inferred; real shapes are compared.
                reshaped = side == "inputs" and old[key].shape != new[key].shape
                if reshaped or old[key].dtype != new[key].dtype:
                    yield f"{key!r} of {name} is {_type(new[key])}, not {_type(old[key])}."


def _type(endpoint: Endpoint) -> str:
    return f"{endpoint.dtype.name} {shape_text(endpoint.shape)}"
