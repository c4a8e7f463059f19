"""What a signature does besides computing: changing state, and drawing random numbers."""

import functools

import tensorflow as tf

from export_pipeline.transforms.graph import ops
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.flow import VARIABLES, Flows, Place
from export_pipeline.transforms.graph.program import LOOPS, PLAIN_CALLS, Program, Reach
from export_pipeline.transforms.savedmodel.endpoints import endpoints
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.traversal import reachable

CLOCK = "Timestamp"

# Prefixes of the ops that are handed state and only read it, or whose state ends with the request.
_HARMLESS = (
    *("ReadVariable", "ResourceGather", "VariableShape", "VarIsInit", "IsVariableInit"),
    *("LookupTableFind", "LookupTableSize", "LookupTableExport", "DisableCopyOnRead", "Ref"),
    *("TensorArray", "Stack", "Mutex", "Iterator", "MakeIterator", "DeleteIterator"),
    *("SimpleMLInference", "Sentencepiece", "Wordpiece"),
)


@functools.cache
def is_random(op: str) -> bool:
    """Whether the op's answer changes by itself, rather than through a variable or an input."""
    definition = ops.registered(op)
    return op == CLOCK or bool(definition and any(a.name == "seed2" for a in definition.attr))


def changes_state(model: SavedModel, *signatures: str) -> bool:
    """Whether a request to these signatures (by default, any) may write to a variable or table."""
    return any(_may_write(node.op) for _, node in model.program.nodes(model.reach(*signatures)))


def has_loops(model: SavedModel) -> bool:
    """Whether an input might keep a request running for ever."""
    return any(node.op in (*LOOPS, "LoopCond") for _, node in model.program.nodes(model.reach()))


def draws_random(program: Program, within: Reach) -> bool:
    return any(is_random(node.op) for _, node in program.nodes(within))


def random_outputs(model: SavedModel, signature: str) -> set[str]:
    """The outputs that depend on a random op, so that two right models may differ in them."""
    program, serving = model.program, model.serving_reach()
    if not draws_random(program, serving):
        return set()
    writers = [model.reach(name) for name in model.signatures if changes_state(model, name)]
    writers += [program.reach([model.init_op])] if model.init_op else []
    random_state = any(draws_random(program, reach) for reach in writers)
    flows = Flows(program, model.reach(signature))
    return {
        name
        for name, output in endpoints(model.signatures[signature].outputs).items()
        if _needs_random(program, flows, Place(program.top, Ref.parse(output.tensor)), random_state)
    }


@functools.cache
def _may_write(op: str) -> bool:
    definition = ops.registered(op)
    if not definition or op.startswith(_HARMLESS):
        return False
    return any(argument.is_ref or argument.type == tf.resource for argument in definition.input_arg)


def _needs_random(program: Program, flows: Flows, output: Place, random_state: bool) -> bool:
    def sources(place: Place) -> list[Place]:
        node = place.body.nodes.get(place.ref.node)
        if node is None or node.op in PLAIN_CALLS:
            return flows.sources(place)
        return [Place(place.body, ref) for ref in place.body.inputs(node)]

    for body, ref in reachable([output], sources):
        if (node := body.nodes.get(ref.node)) and node.op not in PLAIN_CALLS:
            is_state = node.op in VARIABLES or "HashTable" in node.op
            functions = [function.name for function in program.functions_of(node)]
            if is_random(node.op) or (random_state and is_state):
                return True
            if functions and draws_random(program, program.reach([], functions)):
                return True
    return False
