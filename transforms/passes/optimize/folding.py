"""Computes once what is computed from weights alone. A server folds only constants itself.

Left alone: reshapes, which cost nothing, and a large result unless it takes its weights' place.
"""

from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.flow import Place
from export_pipeline.transforms.passes.optimize.constants import FOLDED
from export_pipeline.transforms.passes.optimize.editor import Editor, is_float32

_SMALL = 8192
_LARGEST = 2**24
"""The most values of a weight that is folded. The result passes through the graph's proto."""


def fold_constants(editor: Editor) -> int:
    body, constants, count = editor.body, editor.constants, 0
    for node in editor.nodes(FOLDED):
        ref = Ref(node.name)
        keys = constants.sources(Place(body, ref))
        if not keys or not is_float32(node) or editor.weight(ref):
            continue
        readers = editor.readers(ref)
        if readers and all(editor.is_constant(Ref(reader.name)) for reader in readers):
            continue
        sizes = {key: constants.draft.weights[key].tensor.size for key in keys}
        own = {(body, name) for name in body.ancestors([node.name])}
        large = [key for key, size in sizes.items() if size > _SMALL]
        if all(sizes[key] <= _LARGEST and constants.uses(key) <= own for key in large):
            value = editor.value(ref)
            if value is not None and value.size <= max(_SMALL, *sizes.values()):
                editor.replace(node, editor.constant(node, value))
                count += 1
    return count
