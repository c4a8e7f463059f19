import json
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from export_pipeline.config.settings import Settings
from export_pipeline.inspection.difference import diff_models
from export_pipeline.plan.result import Result
from export_pipeline.report import figures
from export_pipeline.report.charts import DotPlot, Mark
from export_pipeline.report.page import write_diff_report, write_run_report
from export_pipeline.stages.measure import measure
from export_pipeline.stages.port import port
from export_pipeline.stages.work import Work
from export_pipeline.transforms.errors import ExportError
from tests.cli import command
from tests.inspection.browser import ask
from tests.inspection.models import KERNEL, save, save_scorer

CONFIGS = Path(__file__).parents[2] / "configs"
HOSTILE = '"><img src=//example.com/x><script>document.title=1</script>{{7*7}}'
LOOK = """{
  text: page.body.innerText,
  all_text: page.body.textContent,
  foreign: all("script, img, iframe, [src], [href]:not([href^='#'], [href='data:,'])").length,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  height: page.body.scrollHeight,
  open: all(".export[open] h2").map(title => title.textContent),
  broken_links: all("a").filter(link => !page.querySelector(link.hash)).length,
  drawn: all(":is([open], section) :is(.dots, figure path)").filter(p => p.getBBox().y >= 0).length,
  confusion: all("[open] .confusion td").map(cell => cell.textContent),
}"""


def result(name, tensors=20, text="dense", classes=3):
    """A result with every section, made up so that it can have any size."""
    random = np.random.default_rng(tensors)
    keys = [f"{text}_{number}/kernel" for number in range(tensors)]
    sizes = {"source_bytes": 4000, "bytes": 2000}
    planned = {"shape": [10, 100], "storage": "float16", "memory": "float32", "reason": text}
    output = {"signature": text, "output": text, "loader": "cpp", "error": 0.002, "agreement": None}
    by_class = {"precision": [0.5] * classes, "recall": [0.5] * classes}
    return {
        **{"name": name, "status": "published", "version": 1, "path": text, "error": None},
        **{"reason": text, "warnings": [text], "seconds": 1.0, **sizes},
        "tracked": {"assets": [text], "tables": [{"path": text, "type": text}]},
        "stripped": [{"kind": "assert", "node": text, "detail": text}],
        "weights": [{"step": "restore", "settings": {"from": text}}],
        "plan": {
            "precision": "float16",
            "tensors": [{"key": key, "path": key, **planned, **sizes} for key in keys],
            "dropped": [{"key": text, "path": text, "bytes": 8}],
        },
        "gate": {
            **{"mode": "outputs", "inputs": "samples", "rows": 9},
            "outputs": [{**output, "error_limit": 0.01, "agreement_limit": None}],
            "latency": {"result_ms": 1.0, "result_range": [0.9, 1.2], "rows": 9, "change": "none"},
            "accuracy": {
                **{"output": text, "rows": 9, "source": 0.5, "result": 0.5, **by_class},
                "classes": [f"{text}{number}" for number in range(classes)],
                "confusion": random.integers(0, 9, (classes, classes)).tolist(),
            },
        },
        "figures": {
            "handover": {
                "memory_bytes": 9000,
                "signatures": {
                    "tried": {"curl": text, "answer": text, "varies": False},
                    text: {"curl": None, "why_no_curl": text},
                },
            },
            "names": {key: key for key in keys},
            "errors": dict(zip(keys, random.lognormal(-8, 1, tensors).tolist(), strict=True)),
            "histograms": [
                {"name": k, "min": -1, "max": 1, "counts": [1, 5, 2] * 16} for k in keys[:8]
            ],
        },
    }


def test_the_page_of_a_real_run(tmp_path):
    shared = f"source: '{CONFIGS}/models/reviews.py:build', samples: '{CONFIGS}/data/reviews.csv'"
    (tmp_path / "config.yaml").write_text(f"""
        output: serving
        defaults: {{{shared}, label: liked, precision: int8}}
        exports: [{{name: small}}, {{name: strict, max_error: 1e-9}}]
    """)
    done = command("run", "config.yaml", "--json", "--report=out/r.html", cwd=tmp_path, expect=1)
    small = done.exports["small"]
    page = ask(tmp_path / "out/r.html", LOOK)
    assert page["open"] == ["strict", "small"]
    for heading in ("Outputs", "Error by tensor", "Weights", "Plan", "Tracked"):
        assert page["text"].count(heading) >= 2, heading
    assert f"{small['gate']['latency']['result_ms']:.3g} ms" in page["text"]
    assert "The gate refused the result" in page["text"]
    body = '{"signature_name": "serving_default", "inputs": {"text": ["text"]}}'
    assert f"curl http://localhost:8501/v1/models/small:predict -d '{body}'" in page["text"]
    answer = json.loads(re.search(r'{"outputs": .*}', page["text"])[0])["outputs"]
    served = tf.saved_model.load(str(tmp_path / "serving/small/1")).signatures["serving_default"]
    assert answer[0] == pytest.approx(
        served(text=tf.constant(["text"]))["probabilities"][0].numpy()
    )
    assert page["text"].count("after loading") == page["text"].count("curl ") == 1
    assert f"{small['gate']['max_error']:.3g} of 0.1" in page["text"]
    assert all(tensor["reason"] in page["text"] for tensor in small["plan"]["tensors"])
    first_row = small["gate"]["accuracy"]["confusion"][0]
    assert page["confusion"][2:4] == list(map(str, first_row))
    assert (page["foreign"], page["overflow"], page["broken_links"]) == (0, 0, 0)
    assert page["drawn"] > 4


def test_measured_errors_and_histograms_are_numpys_for_constants_too(tmp_path):
    frozen = np.random.default_rng(1).normal(size=(32, 64)).astype(np.float32)
    kernel = tf.Variable(KERNEL.reshape(4, 32), name="layer/kernel")
    module = tf.train.Checkpoint(kernel=kernel)
    module.serve = tf.function(
        lambda x: x @ kernel @ frozen, input_signature=[tf.TensorSpec([1, 4])]
    )
    source = Path(save(module, tmp_path / "source"))
    work = Work(Settings(name="m", source=str(source), precision="float16"), source, None, source)
    found = measure(port(work, tmp_path / "port"), tmp_path).notes["figures"]
    wanted = [
        np.linalg.norm(w - w.astype(np.float16)) / np.linalg.norm(w) for w in (frozen, KERNEL)
    ]
    assert sorted(found["errors"].values()) == pytest.approx(sorted(wanted))
    largest, other = found["histograms"]
    assert largest["counts"] == np.histogram(frozen.astype(np.float64), 48)[0].tolist()
    assert other["name"] == "layer/kernel"


def test_names_stay_text_even_on_a_phone(tmp_path):
    failed = {"name": "\u202e\udc80" + "long" * 100, "status": "failed", "error": HOSTILE}
    write_run_report([result(HOSTILE, text=HOSTILE), failed], tmp_path / "r.html")
    page = ask(tmp_path / "r.html", LOOK, width=400)
    assert (page["foreign"], page["overflow"], page["broken_links"]) == (0, 0, 0)
    assert page["open"] == [r"\u202e\udc80" + "long" * 100, HOSTILE]
    assert page["all_text"].count(HOSTILE) > 40


@pytest.mark.slow
def test_500_exports_put_the_failure_first_and_stay_light(tmp_path):
    results = [result(f"shop-{number}", 30) for number in range(496)]
    results += [Result(status, status).to_json() for status in ("unchanged", "held", "planned")]
    results.append({"name": "last", "status": "failed", "error": "It broke."})
    write_run_report(results, tmp_path / "r.html")
    page = ask(tmp_path / "r.html", LOOK)
    assert page["open"] == ["last"]
    assert "1 failed, 1 held, 496 published, 1 planned, 1 unchanged" in page["text"]
    assert (page["overflow"], page["broken_links"]) == (0, 0)
    assert (tmp_path / "r.html").stat().st_size < 8e6


def test_2000_tensors_and_100_classes_fit_a_few_screens(tmp_path):
    big = result("big", 2000, classes=100)
    write_run_report([big], tmp_path / "r.html")
    page = ask(tmp_path / "r.html", LOOK)
    assert page["height"] < 3000
    assert max(big["figures"]["errors"], key=big["figures"]["errors"].get) in page["text"]
    assert len(set(re.findall(r"dense_\d+/kernel", page["all_text"]))) == 2000
    assert (tmp_path / "r.html").stat().st_size < 1e6


def test_the_page_of_a_diff(scorer, scorer_samples, tmp_path):
    other = save_scorer(tmp_path / "b", kernel=KERNEL * 1.5, scale=3.0, words=["x"], output=HOSTILE)
    write_diff_report(diff_models(scorer, other, scorer_samples), tmp_path / "d.html")
    page = ask(tmp_path / "d.html", LOOK)
    for words in ("Breaks clients", "1 of 3 changed", "was 2.0, and is 3.0", "words.txt", HOSTILE):
        assert words in page["text"]
    assert (page["foreign"], page["overflow"], page["drawn"]) == (0, 0, 1)


def test_a_report_that_cannot_be_written_says_so(tmp_path):
    with pytest.raises(ExportError, match="cannot be written"):
        write_run_report([], tmp_path)


def test_the_plot_is_logarithmic_and_has_room_for_zero_and_infinity():
    plot = DotPlot([Mark("", value, "") for value in (1e-3, 1e-2, 0.0, np.inf, np.nan)])
    heights = [y for _, y, _ in plot.tooltips]
    assert heights == [plot.bottom, (plot.bottom + plot.top) / 2, plot.floor, plot.top, plot.top]


def test_figures_never_round_a_fault_away():
    shares = [figures.percent(share) for share in (0, 1e-9, 0.25, 0.99999, 1)]
    assert shares == ["0%", "<0.1%", "25.0%", ">99.9%", "100%"]
    numbers = [figures.number(value) for value in (1.234e-7, 0.012345, 65504, 1e30, np.inf)]
    assert numbers == ["1.23e-7", "0.0123", "65,504", "1e30", "inf"]


def test_only_a_clear_change_of_latency_is_shown():
    timed = {"rows": 8, "source_ms": 4.0, "source_range": [3.0, 5.0]}
    timed |= {"result_ms": 2.0, "result_range": [1.5, 2.5]}
    notes = [figures.latency_note(timed | {"change": change}) for change in ("none", "faster")]
    assert notes == [
        "1.5 to 2.5 at batch 8; no clear change from the source",
        "1.5 to 2.5 at batch 8; 0.50× the source's 4 ms (3 to 5)",
    ]
