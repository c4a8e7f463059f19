import shutil

import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.transforms.errors import ExportError, Refused
from export_pipeline.transforms.gate.check import Live, Trial, check
from export_pipeline.transforms.gate.limits import Limits
from export_pipeline.transforms.gate.live import record_live_answers
from export_pipeline.transforms.runtime.runner import ModelRunner
from export_pipeline.transforms.runtime.timing import Timing
from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.gate.models import (
    IDS,
    WORDS,
    X,
    edit,
    line_table,
    save,
    save_samples,
    save_scaled,
    save_session,
    traced,
)


@pytest.fixture(scope="module")
def double(tmp_path_factory):
    return save_scaled(tmp_path_factory.mktemp("double"), 2.0)


@pytest.fixture
def copy(double, tmp_path):
    return shutil.copytree(double, tmp_path / "copy")


def failure_of(*arguments, **options):
    (failure,) = check(Trial(*arguments, **options)).failures
    return failure


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_copy_passes_in_both_loaders(double, copy):
    report = check(Trial(double, copy))
    notes = report.to_json()
    assert not report.failures
    assert (notes["inputs"], notes["loaders"]) == ("generated", ["cpp", "python"])
    assert (notes["max_error"], notes["generated_for"]) == (0, ["serving_default"])
    assert min(notes["latency"]["source_ms"], notes["latency"]["result_ms"]) > 0


def test_a_wrong_weight_is_refused_unless_only_loading_is_checked(double, tmp_path):
    wrong = save_scaled(tmp_path, 2.5)
    assert "'y' of serving_default has an error of 0.25" in failure_of(double, wrong)
    report = check(Trial(double, wrong, compares=False))
    assert (report.failures, report.loaders) == ([], ["cpp", "python"])


@pytest.mark.parametrize("compares", [True, False])
def test_missing_variables_are_found_although_the_cpp_loader_loads(double, copy, compares):
    shutil.rmtree(copy / "variables")
    failure = failure_of(double, copy, compares=compares)
    assert "does not answer serving_default in the C++ loader" in failure


def test_a_result_that_only_python_cannot_load_is_refused(double, copy):
    def break_object_graph(model):
        for node in model.meta_graph.object_graph_def.nodes:
            if node.HasField("variable"):
                node.variable.dtype = tf.float16.as_datatype_enum

    assert "not load in the Python loader" in failure_of(double, edit(copy, break_object_graph))


def test_a_result_that_is_wrong_only_in_python_is_refused(tmp_path):
    top, low = tf.Variable(3.0), tf.Variable(1.0)
    source = save(tmp_path / "source", traced(lambda x: {"y": x * top - low}, X), top, low)

    def swap_captures(model):
        for function in model.meta_graph.object_graph_def.concrete_functions.values():
            function.bound_inputs.reverse()

    result = edit(shutil.copytree(source, tmp_path / "result"), swap_captures)
    assert failure_of(source, result).startswith("Only in the Python loader: Output 'y'")


def test_a_changed_interface_is_refused(double, tmp_path):
    fixed = traced(lambda x: {"y": x * 2}, tf.TensorSpec([4], name="x"))
    result = save(tmp_path, {"predict": fixed})
    assert "signatures ['predict'], not ['serving_default']" in failure_of(double, result)
    failure = failure_of(double, result, signatures={"predict": "serving_default"})
    assert failure == "Signature predict: input 'x' was float32 [?], and is float32 [4]."


def test_what_the_source_cannot_do_in_python_is_not_demanded(tmp_path):
    def build():
        counter = tf.compat.v1.Variable(0.0, use_resource=False)
        return {"count": ({"by": tf.constant(1.0)}, {"total": counter.assign_add(1.0)})}

    folder = save_session(tmp_path / "model", build)
    report = check(Trial(folder, folder))
    assert (report.failures, report.loaders) == ([], ["cpp"])
    assert "source fails there too" in report.skipped["python"]


def test_a_source_is_run_whatever_its_tags_devices_and_unused_ops(double, tmp_path):
    def build():
        x = tf.compat.v1.placeholder(tf.float32, [None])
        tf.negative(x, name="training_only")
        return {"serving_default": ({"x": x}, {"y": tf.multiply(x, 2.0, name="y")})}

    def age(model):
        model.program.top.nodes["y"].device = "/job:worker/task:3"
        model.program.top.nodes["training_only"].op = "FromContrib"

    source = edit(save_session(tmp_path / "old", build, tags=("serve", "gpu")), age)
    before = contents(source)
    assert not check(Trial(source, double)).failures
    assert contents(source) == before


def test_a_result_on_a_gpu_needs_soft_placement(tmp_path):
    def build():
        x = tf.compat.v1.placeholder(tf.float32, [None])
        return {"serving_default": ({"x": x}, {"y": tf.multiply(x, 2.0, name="y")})}

    def pin(model):
        model.program.top.nodes["y"].device = "/device:GPU:7"

    folder = edit(save_session(tmp_path / "model", build), pin)
    assert "GPU:7" in failure_of(folder, folder)
    assert not check(Trial(folder, folder, soft_placement=True)).failures


def counting(step):
    seen = tf.Variable(100, dtype=tf.int64)

    def score(x):
        seen.assign_add(step)
        return {"y": -x}

    report = traced(lambda ids: {"seen": ids + seen}, IDS)
    return {"report": report, "score": traced(score, X)}, seen


def test_a_write_that_shows_only_in_another_signature_is_compared(tmp_path):
    source, wrong = save(tmp_path / "a", *counting(1)), save(tmp_path / "b", *counting(2))
    samples = save_samples(tmp_path / "rows.npz", x=[1.0], ids=[0])
    before = contents(source)
    assert not check(Trial(source, source)).failures
    assert contents(source) == before
    assert "'seen' of report" in failure_of(source, wrong, samples=samples)


def noisy(gain, **options):
    def serve(x):
        noise = tf.random.normal(tf.shape(x))
        _, walk = tf.while_loop(
            lambda n, _: n < 5, lambda n, w: (n + 1, w * 0.5 + tf.random.uniform([])), (0, 0.0)
        )
        return {"noisy": x * gain + noise + walk, "plain": x + 1}

    return traced(serve, X, **options)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_unseeded_random_ops_draw_alike_and_are_still_compared(tmp_path, jit_compile):
    source = save(tmp_path / "a", noisy(1.0, jit_compile=jit_compile))
    before = contents(source)
    assert not check(Trial(source, source, xla=jit_compile)).failures
    assert contents(source) == before
    assert "'noisy'" in failure_of(source, save(tmp_path / "b", noisy(1.1)))


def test_the_clock_stands_still(tmp_path):
    folder = save(tmp_path, traced(lambda: {"now": tf.strings.as_string(tf.timestamp())}))
    assert not check(Trial(folder, folder)).failures


def test_a_result_cannot_reach_files_outside_itself(tmp_path):
    (outside := tmp_path / "greeting.txt").write_text("hello ")

    def serve(words):  # The path is computed, so no constant gives it away.
        path = tf.strings.join([str(tmp_path), "greeting.txt"], "/")
        return {"y": tf.io.read_file(path) + words}

    folder = save(tmp_path / "model", traced(serve, WORDS))
    with pytest.raises(ExportError, match=f" {outside} which lies outside the export"):
        check(Trial(folder, folder))


def test_a_result_reads_its_own_assets_and_the_files_that_requests_name(tmp_path):
    table = line_table(tmp_path / "words.txt", "yes", "no")
    (named := tmp_path / "request.txt").write_text("no")
    serve = traced(lambda words: {"id": table.lookup(tf.io.read_file(words[0]))}, WORDS)
    source = save(tmp_path / "a (1)+", serve, table)
    samples = save_samples(tmp_path / "rows.npz", words=[str(named)])
    assert not check(Trial(source, source, samples=samples)).failures


def test_a_missing_asset_is_named_by_its_own_path(tmp_path):
    table = line_table(tmp_path / "words.txt", "a", "b")
    source = save(tmp_path / "source", traced(lambda x: {"y": table.lookup(x)}, WORDS), table)
    result = shutil.copytree(source, tmp_path / "result")
    (result / "assets/words.txt").unlink()
    assert str(result / "assets/words.txt") in check(Trial(source, result)).failures[0]


def test_a_changed_vocabulary_is_found_without_samples(tmp_path):
    table = line_table(tmp_path / "words.txt", "aardvark", "zebra")
    source = save(tmp_path / "a", traced(lambda words: {"id": table.lookup(words)}, WORDS), table)
    result = shutil.copytree(source, tmp_path / "b")
    (result / "assets/words.txt").write_text("zebra\naardvark")
    assert "'id' of serving_default" in failure_of(source, result)


def test_a_source_without_one_finite_answer_does_not_pass(tmp_path):
    folder = save_scaled(tmp_path, np.nan)
    with pytest.raises(ExportError, match="no answer that can be compared"):
        check(Trial(folder, folder))


def plain_signatures():
    return {
        "serving_default": traced(lambda x: {"y": tf.debugging.check_numerics(x, "NaN!")}, X),
        "ids": traced(
            lambda ids, more: {"y": ids + more}, IDS, tf.TensorSpec([], tf.int64, "more")
        ),
    }


@pytest.fixture(scope="module")
def soundless(tmp_path_factory):
    return save(tmp_path_factory.mktemp("soundless"), plain_signatures())


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    sound = traced(lambda words: {"y": tf.audio.decode_wav(words[0])[0]}, WORDS)
    return save(tmp_path_factory.mktemp("several"), plain_signatures() | {"sound": sound})


def test_signatures_that_the_samples_do_not_fit_are_named(several, soundless, tmp_path):
    samples = save_samples(tmp_path / "rows.npz", x=np.ones(40), other=np.ones(40))
    with pytest.raises(Refused, match=r"sound accepts none.*`samples: \{sound: FILE\}`"):
        check(Trial(several, several, samples=samples))
    report = check(Trial(several, several, samples=samples, compares=False))
    assert any(warning.startswith("sound was NOT checked") for warning in report.warnings)
    report = check(Trial(soundless, soundless, samples=samples))
    notes = report.to_json()
    assert (notes["inputs"], notes["rows"], notes["generated_for"]) == ("samples", 40, ["ids"])
    assert any(warning.startswith("ids was checked on generated") for warning in report.warnings)


def test_samples_that_cannot_be_used_are_errors(soundless, tmp_path):
    unfit = save_samples(tmp_path / "unfit.npz", p=[1.0], q=[1.0])
    rejected = save_samples(tmp_path / "nan.npz", x=[np.nan, 1.0], other=[0, 0])
    fine = save_samples(tmp_path / "fine.npz", x=[1.0], grade=["good"])
    for options, reason in (
        ({"samples": unfit}, r"unfit\.npz.*'x'"),
        ({"samples": {"serving": fine}}, "names the signature 'serving'"),
        ({"samples": rejected}, r"source itself cannot answer.*nan\.npz, rows.*NaN!"),
        ({"samples": fine, "label": "class"}, "'class'"),
        ({"samples": fine, "label": "grade", "limits": Limits(None, None, 0.1)}, "No output pre"),
        ({"limits": Limits({"z": 0.1})}, "max_error names the output 'z'"),
        ({"limits": Limits(kinds={"z": "ids"})}, "outputs names the output 'z'"),
    ):
        with pytest.raises(ExportError, match=reason):
            check(Trial(soundless, soundless, **options))


def test_signatures_that_feed_the_same_tensor_share_samples(tmp_path):
    def build():
        x = tf.compat.v1.placeholder(tf.float32, [None])
        return {"predict": ({"x": x}, {"y": -x}), "regress": ({"inputs": x}, {"outputs": x * 2})}

    folder = save_session(tmp_path / "model", build)
    samples = save_samples(tmp_path / "rows.npz", x=[1.0, 2.0], other=[0, 0])
    calls = check(Trial(folder, folder, samples=samples)).calls
    assert calls[1].inputs["inputs"].tolist() == [1, 2]


def against_live(folder, functions):
    live = {name: lambda inputs, f=f: f(**inputs) for name, f in functions.items()}
    file = record_live_answers(live, SavedModel(folder), None, None, folder.with_suffix(".live"))
    return file and check(Trial(folder, folder, live=Live(folder, file, Limits())))


def test_a_saved_model_that_differs_from_its_live_function_is_refused(copy):
    assert not against_live(copy, {"serving_default": lambda x: {"y": x * 2}}).failures
    (failure,) = against_live(copy, {"serving_default": lambda x: {"y": x * 4}}).failures
    assert "differs from the live function: Output 'y'" in failure
    assert "error of 0.5" in failure


def test_live_state_starts_where_the_saved_state_does(tmp_path):
    functions, seen = counting(1)
    folder = save(tmp_path / "model", functions, seen)
    notes = against_live(folder, functions).to_json()
    assert notes["live"] == {"signatures": ["report", "score"], "max_error": 0, "min_agreement": 1}
    assert "'seen' of report" in against_live(folder, functions).failures[0]  # It has moved on.


def test_outputs_beside_a_random_one_are_still_held_to_the_live_function(tmp_path):
    function = noisy(1.0)
    folder = save(tmp_path / "model", function)
    assert not against_live(folder, {"serving_default": function}).failures
    wrong = {"serving_default": lambda x: function(x) | {"plain": x}}
    assert "'plain'" in against_live(folder, wrong).failures[0]


def test_a_live_function_that_cannot_run_records_nothing(copy):
    assert against_live(copy, {"serving_default": lambda x: 1 / 0}) is None


def test_a_much_slower_result_passes_with_a_warning(double, tmp_path):
    def laborious(x):
        _, y = tf.while_loop(lambda n, _: n < 4000, lambda n, y: (n + 1, -y), (0, x))
        return {"y": y * 2}

    report = check(Trial(double, save(tmp_path, traced(laborious, X))))
    assert not report.failures
    assert "slower than the source" in report.warnings[0]


def time_by_host(monkeypatch, milliseconds):
    """Times each model by `milliseconds(runner, whether the result has been timed yet)`."""
    timed = set()

    def fake(runner, *_, **__):
        timed.add(runner.model.folder)
        ms = milliseconds(runner, len(timed) > 1)
        return Timing(ms, ms, ms, runs=9)

    monkeypatch.setattr(ModelRunner, "timing", fake)


def test_a_host_that_became_busy_is_no_reason_to_warn(double, tmp_path, monkeypatch):
    time_by_host(monkeypatch, lambda _, is_busy: 9.0 if is_busy else 1.0)
    report = check(Trial(double, save(tmp_path, traced(lambda x: {"y": x + x}, X))))
    assert (report.latency.source.ms, report.latency.result.ms, report.warnings) == (9, 9, [])


def test_the_same_ops_are_never_called_slower(double, copy, monkeypatch):
    time_by_host(monkeypatch, lambda runner, _: 1.0 if runner.model.folder == double else 9.0)
    report = check(Trial(double, copy))
    assert (report.latency.source.ms, report.latency.result.ms, report.warnings) == (1, 9, [])


@pytest.mark.parametrize(
    ("function", "turns", "change"),
    [
        (lambda x: {"y": x + x}, [9, 1, 1, 9], "faster"),
        (lambda x: {"y": x + x}, [9, 1, 1, 1], "none"),  # The host had been busy.
        (None, [9, 1, 1, 9], "none"),  # The very same ops.
    ],
)
def test_a_speed_up_must_show_twice(double, copy, tmp_path, monkeypatch, function, turns, change):
    times = iter(turns)
    time_by_host(monkeypatch, lambda *_: next(times))
    result = save(tmp_path / "other", traced(function, X)) if function else copy
    assert check(Trial(double, result)).to_json()["latency"]["change"] == change
