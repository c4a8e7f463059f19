import pytest
import tensorflow as tf

from export_pipeline.transforms.passes.servable import problems
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.tracing import cases
from tests.tracing.cases import S, X, serving


def saved(folder, module=None, options=None, **signatures):
    tf.saved_model.save(module or tf.Module(), folder, signatures, options)
    return SavedModel(folder)


def test_python_is_refused_with_its_signature_and_source_line(tmp_path):
    inner = tf.function(lambda x: tf.numpy_function(abs, [x], x.dtype))
    options = tf.saved_model.SaveOptions(save_debug_info=True)

    model = saved(tmp_path, options=options, good=serving(X)(tf.abs), bad=serving(X)(inner))

    (problem,) = problems(model)
    assert problem.startswith("Signature 'bad' calls tf.numpy_function")
    assert f"{__file__}:" in problem


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("Addons>Gelu", "not registered"),
        ("BoostedTreesBucketize", "no kernel"),
        ("CaseFoldUTF8", None),
        ("TFText>RoundRobinTrim", None),
    ],
)
def test_ops_are_judged_by_what_the_stock_server_has(tmp_path, op, expected):
    model = saved(tmp_path, serve=serving(X)(lambda x: tf.sin(x)))
    next(node for _, node in model.program.nodes() if node.op == "Sin").op = op

    found = problems(model)

    assert [op in problem and expected in problem for problem in found] == [True] * bool(expected)


def test_literal_paths_are_named_and_assets_and_requested_paths_are_fine(tmp_path):
    module, path = tf.Module(), cases.write("words.txt", "a")
    module.asset = tf.saved_model.Asset(path)
    module.table = tf.lookup.StaticHashTable(cases.by_line(path), -1)
    untracked = tf.saved_model.Asset(cases.write("untracked.txt", "b"))
    read = tf.function(tf.io.read_file)

    model = saved(
        tmp_path,
        module,
        asset=serving(S)(lambda s: (read(module.asset.asset_path), module.table.lookup(s))),
        requested=serving(S)(lambda s: read(s[0] + ".txt")),
        literal=serving(S)(lambda s: read(tf.constant("secret"))),
        joined=serving(S)(lambda s: read("/data/" + s[0])),
        untracked=serving(S)(lambda s: tf.io.read_file(untracked)),
    )

    assert [problem.split(" by its literal path")[0] for problem in problems(model)] == [
        "Signature 'joined' reads /data/",
        "Signature 'literal' reads secret",
        f"Signature 'untracked' reads {untracked.asset_path.numpy().decode()}",
    ]
