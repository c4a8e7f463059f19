import collections

import pytest
import tensorflow as tf

from export_pipeline.transforms.passes.strip import strip_control_dependencies
from export_pipeline.transforms.precision.port import port_model
from export_pipeline.transforms.savedmodel.model import SavedModel
from export_pipeline.transforms.tracing.save import save_traced
from tests.tracing import cases
from tests.tracing.answers import assert_answers
from tests.tracing.cases import DEFAULT, S, X, serving, v1

Stripped = collections.namedtuple("Stripped", "folder dropped")


def stripped(source, **options):
    result = source.with_name("stripped")
    port_model(source, result, strip_control_dependencies=True, **options)
    dropped = strip_control_dependencies(SavedModel(source))
    return Stripped(result, sorted((item["kind"], item["detail"]) for item in dropped))


def from_builder(built, tmp_path, **options):
    return stripped(save_traced(built, tmp_path / "source").model.folder, **options)


def test_rule_1_reaches_nested_functions_branches_and_loops(tmp_path):
    calls = tf.Variable(0, name="calls")

    @tf.function
    def checked(x):
        tf.debugging.assert_positive(x, message="not positive")
        return x + 1

    @serving(X)
    def serve(x):
        for _ in tf.range(2):
            if tf.size(x) > 0:
                tf.print("in a loop", x)
                calls.assign_add(1)
                x = checked(x)
        tf.debugging.check_numerics(1 / (x - x), "infinite")
        return x

    result = from_builder(serve, tmp_path)

    assert [kind for kind, _ in result.dropped] == ["assert", "assert", "print", "write"]
    assert [detail[:8] for _, detail in result.dropped] == [
        "infinite",
        "not posi",
        "in a loo",
        "calls",
    ]
    assert_answers(result.folder, [(DEFAULT, {"x": [-5.0]}, {"output_0": [-3.0]})])
    model = SavedModel(result.folder)
    left = {node.op for _, node in model.program.nodes(model.reach())}
    assert not left & {"Assert", "PrintV2", "AssignAddVariableOp", "CheckNumerics", "All"}


def test_rules_2_and_4_writes_that_outputs_depend_on_stay_in_order(tmp_path):
    step, total, log = (tf.Variable(0.0, name=name) for name in ("step", "total", "log"))

    @tf.function
    def note(x):
        log.assign_add(x[0])
        if x[0] > 0:
            total.assign_add(step)

    @serving(X)
    def add(x):
        step.assign_add(1.0)
        tf.print(step)
        note(x)
        step.assign_add(10.0)
        return x

    result = from_builder({"add": add, "read": serving(X)(lambda x: x + total)}, tmp_path)

    assert [detail for kind, detail in result.dropped if kind == "write"] == ["log"]
    call = ("add", {"x": [1.0]}, {"output_0": [1.0]})
    assert_answers(result.folder, [call, call, ("read", {"x": [0.0]}, {"output_0": [1.0 + 12.0]})])


def test_rule_3_tables_are_still_filled(tmp_path):
    module = tf.Module()
    module.at_load = cases.pairs(["a"], [1])
    module.seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)

    @serving(S)
    def serve(s):
        module.seen.insert(s, tf.ones_like(s, tf.int32))
        return module.at_load.lookup(s) + cases.pairs(s, tf.range(tf.size(s))).lookup(s)

    result = from_builder(serve, tmp_path)

    assert [kind for kind, _ in result.dropped] == ["write"]
    assert_answers(result.folder, [(DEFAULT, {"s": [b"b", b"a"]}, {"output_0": [-1, 2]})])


@pytest.fixture
def tf1_control_flow():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def test_a_tf1_graph_with_its_own_control_flow(tmp_path, tf1_control_flow):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None])
        calls, total = (v1.Variable(0.0, name=n, use_resource=False) for n in ("calls", "total"))

        def step(i, y):
            with tf.control_dependencies([v1.assert_positive(y), v1.assign_add(calls, 1.0)]):
                return i + 1, v1.Print(y, [y], "round") + 1

        looped = v1.while_loop(lambda i, _: i < 2, step, [0, x])[1]
        with tf.control_dependencies([v1.assign_add(total, 100.0), v1.assert_positive(x)]):
            y = looped + total.read_value()
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "source"), {"x": x}, {"y": y})

    result = stripped(tmp_path / "source")

    assert [kind for kind, _ in result.dropped] == ["assert", "assert", "print", "write"]
    calls = [(DEFAULT, {"x": [-5.0]}, {"y": [wanted]}) for wanted in (97.0, 197.0)]
    assert_answers(result.folder, calls)
