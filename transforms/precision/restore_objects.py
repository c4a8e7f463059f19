"""Decoding narrow weights at load, for Python's TF2 loader, which never runs the restore op.

That loader restores object by object and never casts. So each narrow weight belongs, in the
checkpoint, to a helper object whose restore function decodes it and assigns it to the variable.
The helper's save function gives empty tensors, which its restore function ignores: a model that
is loaded and saved again stores its variables as ordinary float32.

The helper has to be a resource. Save functions on the variable itself load well, but a second
save of that model is silently unloadable; a plain user object cannot be saved again at all.

Loaded in graph mode, the helpers run with `tables_initializer()`. TF1's initializers raise on a
variable or a resource that has none of its own, so each gets one that does nothing.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.checkpoint.names import ATTRIBUTES
from export_pipeline.transforms.compat import tf_private
from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Body, Ref
from export_pipeline.transforms.graph.builder import NodeBuilder
from export_pipeline.transforms.precision.plan import Plan, TensorPlan
from export_pipeline.transforms.savedmodel.draft import Draft
from export_pipeline.transforms.savedmodel.objects import DECODER, GENERIC, Objects, Stored

_RESOURCE_METHODS = ("_create_resource", "_initialize")


def add_decoders(draft: Draft, objects: Objects, plan: Plan) -> None:
    variables = objects.variables()
    tensors = [tensor for tensor in plan.tensors if tensor.widened and tensor.key in variables]
    if not tensors:
        return
    create = _create_function(draft, objects)
    no_ops = objects.add(user_object=GENERIC | {"identifier": "trackable_list_wrapper"})
    skips: dict[str, str] = {}
    for number, tensor in enumerate(tensors):
        keys = {key.partition(ATTRIBUTES)[2]: key for key in tensor.stored()}
        specs = {name: tf.TensorSpec(None, tensor.stored()[key][0]) for name, key in keys.items()}
        if tensor.storage not in skips:
            skips[tensor.storage] = _skip_function(draft, specs)
        variable, skip = variables[tensor.key], skips[tensor.storage]
        functions = {
            # `tf.saved_model.save` fails on two objects that share a save function.
            "save_function": _save_function(draft, objects, specs),
            "restore_function": _restore_function(draft, objects, tensor, specs, variable, skip),
        }
        decoder = objects.add(
            0,
            f"{DECODER}_{number}",
            resource={},
            children=[{"local_name": name, "node_id": create} for name in _RESOURCE_METHODS],
            saveable_objects={".TENSORS": functions},
        )
        full_name = objects.stored[variable].attributes[0].full_name
        # The loader still wants to find the variable in the checkpoint, with nothing to restore.
        objects.stored[variable] = Stored()
        objects.nodes[variable].ClearField("saveable_objects")
        objects.nodes[variable].children.add(local_name="_initializer_op", node_id=no_ops)
        objects.stored[decoder] = Stored(
            attributes=[
                {"name": name, "checkpoint_key": key, "full_name": full_name}
                for name, key in keys.items()
            ]
        )


def _create_function(draft: Draft, objects: Objects) -> int:
    body = draft.program.add_function("__inference_widener")
    _returns(body, [body.add_constant("nothing", np.array(0, np.int32))])
    return _expose(objects, body, None, tf.TensorSpec([], tf.int32))


def _save_function(draft: Draft, objects: Objects, specs: Mapping[str, tf.TensorSpec]) -> int:
    body = draft.program.add_function("__inference_widener_save")
    empties = [np.empty(0, spec.dtype.as_numpy_dtype) for spec in specs.values()]
    _returns(body, [body.add_constant("empty", empty) for empty in empties])
    return _expose(objects, body, None, dict(specs))


def _restore_function(
    draft: Draft,
    objects: Objects,
    tensor: TensorPlan,
    specs: Mapping[str, tf.TensorSpec],
    variable: int,
    skip: str,
) -> int:
    assert tensor.encoding
    types = _types(specs)
    widen, (*stored, handle) = _function(draft, "__inference_widen", specs)
    value = tensor.encoding.decode_ops(NodeBuilder(widen, "widen"), stored)
    assign = widen.add("AssignVariableOp", "assign", [handle, value], dtype=tf.float32)
    _returns(widen, [widen.add_constant("done", np.array(True))], assign)

    body, inputs = _function(draft, "__inference_widener_restore", specs)
    size = body.add("Size", "size", inputs[:1], T=types[0], out_type=tf.int64)
    branch = body.add(
        "If",
        "widen_unless_empty",
        [body.add_cast("is_filled", size, tf.int64, tf.bool), *inputs],
        Tcond=tf.bool,
        Tin=types,
        Tout=[tf.bool],
        then_branch=ops.function_value(widen.name),
        else_branch=ops.function_value(skip),
    )
    # In graph mode a call is run only for the sake of its result.
    _returns(body, [branch], branch)
    return _expose(objects, body, dict(specs), tf.TensorSpec([], tf.bool), [variable])


def _skip_function(draft: Draft, specs: Mapping[str, tf.TensorSpec]) -> str:
    body, _ = _function(draft, "__inference_skip", specs)
    _returns(body, [body.add_constant("done", np.array(False))])
    return body.name


def _function(
    draft: Draft, name: str, specs: Mapping[str, tf.TensorSpec]
) -> tuple[Body, list[Ref]]:
    """A function of the stored tensors and then the variable's handle."""
    body = draft.program.add_function(name)
    return body, [body.add_argument("input", dtype) for dtype in _types(specs)]


def _types(specs: Mapping[str, tf.TensorSpec]) -> list[tf.DType]:
    return [*(spec.dtype for spec in specs.values()), tf.resource]


def _returns(body: Body, results: Sequence[Ref], effect: Ref | None = None) -> None:
    assert body.function
    for result in results:
        body.add_return(result)
    if effect:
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
