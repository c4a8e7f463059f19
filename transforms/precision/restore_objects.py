"""Decoding narrow weights at load, for Python's TF2 loader, which never runs the restore op.

That loader restores object by object and never casts. So the narrow weights belong, in the
checkpoint, to a helper object whose restore function decodes them and assigns their variables.
The helper's save function gives empty tensors, which its restore function ignores: a model that
is loaded and saved again stores its variables as ordinary float32.

There is one helper for all weights, as the loader spends far longer on a function than on a
variable. For the same reason, weights that are decoded by the same ops share a function.

The helper has to be a resource. Save functions on the variable itself load well, but a second
save of that model is silently unloadable; a plain user object cannot be saved again at all.

Loaded in graph mode, the helper runs with `tables_initializer()`. TF1's initializers raise on a
variable or a resource that has none of its own, so each gets one that does nothing.
"""

import inspect
from collections.abc import Mapping, Sequence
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
    shared: dict[bytes, str] = {}
    calls = []
    for number, (tensor, widening) in enumerate(zip(tensors, widenings, strict=True)):
        if (text := widening.text()) not in shared:
            shared[text] = widening.unless_empty()
        handle = inputs[len(stored) + number]
        given = [*(values[key] for key in tensor.stored()), handle, layouts[number]]
        calls.append(
            body.add(shared[text], f"widen_{number}", given, _disable_call_shape_inference=True)
        )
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

    def unless_empty(self) -> str:
        """Names a function that calls this one, or does nothing if the stored tensors are empty."""
        skip, _ = _function(self._draft, "__inference_skip", self._types)
        _returns(skip, [skip.add_constant("done", np.array(False))])
        body, inputs = _function(self._draft, "__inference_widen_unless_empty", self._types)
        size = body.add("Size", "size", inputs[:1], T=self._types[0], out_type=tf.int64)
        branch = body.add(
            "If",
            "branch",
            [body.add_cast("is_filled", size, tf.int64, tf.bool), *inputs],
            Tcond=tf.bool,
            Tin=self._types,
            Tout=[tf.bool],
            then_branch=ops.function_value(self._body.name),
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
    assert body.function
    for result in results:
        body.add_return(result)
    for effect in effects:
        body.function.signature.is_stateful = True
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
