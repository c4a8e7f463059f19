"""Decoding narrow weights at load, for Python's TF2 loader, which never runs the restore op.

That loader restores object by object and never casts. So the narrow weights belong, in the
checkpoint, to a helper object whose restore function decodes them and assigns their variables.
The helper's save function gives empty tensors, which its restore function ignores: a model that
is loaded and saved again stores its variables as ordinary float32.

There is one helper for all weights, as the loader spends far longer on a function than on a
variable. For the same reason, weights that are decoded by the same ops share a function, and where
there are many, one call takes a group of them.

The helper has to be a resource. Save functions on the variable itself load well, but a second
save of that model is silently unloadable; a plain user object cannot be saved again at all.

Loaded in graph mode, the helper runs with `tables_initializer()`. TF1's initializers raise on a
variable or a resource that has none of its own, so each gets one that does nothing.
"""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint.decoder import DECODER, decoders_key
from export_pipeline.transforms.checkpoint.names import ATTRIBUTES
from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.builder import NodeBuilder
from export_pipeline.transforms.precision.plan import Plan, TensorPlan
from export_pipeline.transforms.savedmodel.draft import Draft
from export_pipeline.transforms.savedmodel.objects import GENERIC, Objects, Stored

_RESOURCE_METHODS = ("_create_resource", "_initialize")
_WORTH_GROUPING = 25


def add_decoder(draft: Draft, objects: Objects, plan: Plan) -> dict[str, str]:
    """Returns the key under which each tensor that the helper takes has to be stored."""
    known = objects.variables()
    tensors = [tensor for tensor in plan.tensors if tensor.widened and tensor.key in known]
    if not tensors:
        return {}
    variables = [known[tensor.key] for tensor in tensors]
    stored = {key: dtype for tensor in tensors for key, (dtype, _) in tensor.stored().items()}
    stored = {key: stored[key] for key in sorted(stored, key=decoders_key)}  # As they are passed.
    create = _create_function(draft, objects)
    functions = {
        "save_function": _save_function(draft, objects, stored),
        "restore_function": _restore_function(draft, objects, tensors, stored, variables),
    }
    decoder = objects.add(
        0,
        DECODER,
        resource={},
        children=[{"local_name": name, "node_id": create} for name in _RESOURCE_METHODS],
        saveable_objects={".TENSORS": functions},
    )
    objects.stored[decoder] = Stored()
    no_ops = objects.add(user_object=GENERIC | {"identifier": "trackable_list_wrapper"})
    for variable in variables:
        (taken,) = objects.stored[variable].attributes
        objects.stored[decoder].attributes.add(
            name=str(variable),
            checkpoint_key=decoders_key(taken.checkpoint_key),
            full_name=taken.full_name,
        )
        # The loader still wants to find the variable in the checkpoint, with nothing to restore.
        objects.stored[variable] = Stored()
        objects.nodes[variable].ClearField("saveable_objects")
        objects.nodes[variable].children.add(local_name="_initializer_op", node_id=no_ops)
    return {key: decoders_key(key) for key in stored}


def _specs(stored: Mapping[str, tf.DType]) -> dict[str, tf.TensorSpec]:
    return {
        decoders_key(key).partition(ATTRIBUTES)[2]: tf.TensorSpec(None, dtype)
        for key, dtype in stored.items()
    }


def _create_function(draft: Draft, objects: Objects) -> int:
    body, _ = _function(draft, "__inference_widener", [])
    _returns(body, [body.add_constant("nothing", np.array(0, np.int32))])
    return _expose(objects, body, None, tf.TensorSpec([], tf.int32))


def _save_function(draft: Draft, objects: Objects, stored: Mapping[str, tf.DType]) -> int:
    body, _ = _function(draft, "__inference_widener_save", [])
    empties = {
        dtype: body.add_constant("empty", np.empty(0, dtype.as_numpy_dtype))
        for dtype in dict.fromkeys(stored.values())
    }
    _returns(body, [empties[dtype] for dtype in stored.values()])
    return _expose(objects, body, None, _specs(stored))


def _restore_function(
    draft: Draft,
    objects: Objects,
    tensors: Sequence[TensorPlan],
    stored: Mapping[str, tf.DType],
    variables: Sequence[int],
) -> int:
    types = [*stored.values(), *[tf.resource] * len(tensors)]
    body, inputs = _function(draft, "__inference_widener_restore", types)
    values = dict(zip(stored, inputs, strict=False))
    widenings = [_Widening(draft, tensor) for tensor in tensors]
    layouts = _layouts(body, [widening.layout for widening in widenings], inputs[0], types[0])
    alike: dict[bytes, tuple[_Widening, list[list[Ref]]]] = {}
    for tensor, widening, handle, layout in zip(
        tensors, widenings, inputs[len(stored) :], layouts, strict=True
    ):
        _, arguments = alike.setdefault(widening.text(), (widening, []))
        arguments.append([*(values[key] for key in tensor.stored()), handle, layout])
    calls = [call for first, arguments in alike.values() for call in first.calls(body, arguments)]
    # In graph mode a call is run only for the sake of its result.
    _returns(body, [body.add_constant("done", np.array(True))], calls)
    return _expose(objects, body, _specs(stored), tf.TensorSpec([], tf.bool), variables)


def _layouts(body: Body, rows: Sequence[list[int]], first: Ref, dtype: tf.DType) -> list[Ref]:
    """They depend on an argument, as Grappler copies a function for each constant that it gets."""
    nodes, width = NodeBuilder(body, "layouts"), max(1, *map(len, rows))
    one = nodes.op("Sign", nodes.op("Size", first, T=dtype, out_type=tf.int64), T=tf.int64)
    padded = [row + [-1] * (width - len(row)) for row in rows]  # A product with zeros is constant.
    table = nodes.op("Mul", padded, one, T=tf.int64)
    unpacked = nodes.op("Unpack", table, T=tf.int64, num=len(rows))
    return [Ref(unpacked.node, number) for number in range(len(rows))]


class _Widening(NodeBuilder):
    """A function that decodes one weight and assigns it.

    Its constants come from its last argument, `layout`, so that it suits weights of other shapes.
    """

    def __init__(self, draft: Draft, tensor: TensorPlan) -> None:
        assert tensor.encoding
        self._draft = draft
        self._types = [*(dtype for dtype, _ in tensor.stored().values()), tf.resource, tf.int64]
        body, (*stored, handle, self._layout) = _function(draft, "__inference_widen", self._types)
        super().__init__(body, "widen")
        self.layout: list[int] = []
        value = tensor.encoding.decode_ops(self, stored)
        assign = self.op("AssignVariableOp", handle, value, dtype=tf.float32)
        _returns(body, [body.add_constant("done", np.array(True))], [assign])

    def text(self) -> bytes:
        """Equal for functions that do the same. `tidy` removes those that go unused."""
        nodes = self._body.nodes.values()
        return b"".join(node.SerializeToString(deterministic=True) for node in nodes)

    def calls(self, body: Body, arguments: Sequence[list[Ref]]) -> Iterator[Ref]:
        """Adds to `body` what runs this function on each list of arguments."""
        size = math.isqrt(len(arguments)) if len(arguments) >= _WORTH_GROUPING else 1
        grouped = len(arguments) - len(arguments) % size
        for count, rows in ((size, arguments[:grouped]), (1, arguments[grouped:])):
            function = self._unless_empty(count)
            for start in range(0, len(rows), count):
                given = [ref for row in rows[start : start + count] for ref in row]
                yield body.add(function, "widen", given, _disable_call_shape_inference=True)

    def _repeated(self, count: int) -> str:
        """Names a function that calls this one for `count` weights."""
        if count == 1:
            return self._body.name
        width = len(self._types)
        body, inputs = _function(self._draft, "__inference_widen_group", self._types * count)
        calls = [
            body.add(self._body.name, "widen", inputs[start : start + width])
            for start in range(0, len(inputs), width)
        ]
        _returns(body, [body.add_constant("done", np.array(True))], calls)
        return body.name

    def _unless_empty(self, count: int) -> str:
        """Like `_repeated`, but the function does nothing if the stored tensors are empty."""
        types = self._types * count
        skip, _ = _function(self._draft, "__inference_skip", types)
        _returns(skip, [skip.add_constant("done", np.array(False))])
        body, inputs = _function(self._draft, "__inference_widen_unless_empty", types)
        size = body.add("Size", "size", inputs[:1], T=types[0], out_type=tf.int64)
        branch = body.add(
            "If",
            "branch",
            [body.add_cast("is_filled", size, tf.int64, tf.bool), *inputs],
            Tcond=tf.bool,
            Tin=types,
            Tout=[tf.bool],
            then_branch=ops.function_value(self._repeated(count)),
            else_branch=ops.function_value(skip.name),
        )
        _returns(body, [], [branch])
        assert body.function
        body.function.attr["_noinline"].b = True
        return body.name

    def constant(self, value: object) -> Ref:
        array = np.array(value, np.int64)
        places = super().constant(len(self.layout) + np.arange(array.size).reshape(array.shape))
        self.layout += array.reshape(-1).tolist()
        return self.op("Gather", self._layout, places, Tparams=tf.int64, Tindices=tf.int64)


def _function(draft: Draft, name: str, types: Sequence[tf.DType]) -> tuple[Body, list[Ref]]:
    body = draft.program.add_function(name)
    return body, [body.add_argument(f"input_{n}", dtype) for n, dtype in enumerate(types)]


def _returns(body: Body, results: Sequence[Ref], effects: Sequence[Ref] = ()) -> None:
    for result in results:
        body.add_return(result)
    for effect in effects:
        body.signature.is_stateful = True
        body.add_control_return(effect.node)


def _expose(
    objects: Objects, body: Body, argument: Any, result: Any, captures: Sequence[int] = ()
) -> int:
    """Makes a function of one structured argument, or none, an object that Python can call."""
    encode = tf_private.encode_structure
    arguments = () if argument is None else (argument,)
    saved = objects.graph.concrete_functions[body.name]
    saved.bound_inputs[:] = captures
    saved.canonicalized_input_signature.CopyFrom(encode((arguments, {})))
    saved.output_signature.CopyFrom(encode(result))
    flat = body.arguments[: len(body.arguments) - len(captures)]
    spec = inspect.FullArgSpec(["tensors"] * len(arguments), None, None, None, [], None, {})
    function = {
        "concrete_function_name": body.name,
        "argument_keywords": flat,
        "allowed_positional_arguments": len(flat),
        "function_spec": {"fullargspec": encode(spec), "input_signature": encode(None)},
    }
    return objects.add(bare_concrete_function=function)
