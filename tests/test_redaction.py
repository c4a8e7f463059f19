import pytest

from export_pipeline.transforms.errors import ExportError, brief
from export_pipeline.transforms.redaction import Redaction, call_noting_quotes, texts_in

PRIVATE = Redaction(list(texts_in({"a": {"b": ["tok-1234"]}, "n": 3})), ["/no/Ann Lee/x.csv"], True)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({"error": "/no/Ann Lee/x.csv, line 3: bad"}, {"error": "x.csv, line 3: bad"}),
        ({"error": 'File "/srv/acme/m.py", line 3'}, {"error": "File [withheld], line 3"}),
        ({"error": "See gs://acme/runs/m or /srv/acme/m."}, {"error": "See m or m."}),
        ({"error": "401 for Xtok-1234, 3 times"}, {"error": "401 for X[withheld], 3 times"}),
        ({"error": "Unexpected KeyError: Jane"}, {"error": "Unexpected KeyError: [withheld]"}),
        ({"output": "y", "why": "'y' is 'Jane'"}, {"output": "y", "why": "'y' is [withheld]"}),
        ({"modules": ["/no/a b/c d.py", "/no/m/7"]}, {"modules": ["c d.py", "m/7"]}),
        ({"classes": ["flu", "gout"]}, {"classes": [0, 1]}),
        ({"classes": [7, 908172635]}, {"classes": [0, 1]}),
    ],
)
def test_what_is_private_goes(given, shown):
    assert PRIVATE(given) == shown


def test_names_and_figures_stay():
    document = {
        "key": "/.ATTRIBUTES/VARIABLE_VALUE",
        "why": "dense/kernel is on /device:GPU:0, at 1/2 of 3",
        "classes": [3, 5],
        "slices": [{"column": "city", "value": "New York"}],
        "error": "Where city is 'New York': too low",
    }
    assert PRIVATE(document) == document


def fail():
    raise ExportError(f"It does not run: {brief(ValueError('cannot convert Jane'))}")


def test_the_words_of_a_library_go_only_where_it_saw_rows():
    with pytest.raises(ExportError) as caught:
        call_noting_quotes(f"{__name__}:fail")
    error, quotes = str(caught.value), caught.value.quotes

    assert PRIVATE.with_quotes(quotes)(error) == "It does not run: [withheld]"
    assert Redaction().with_quotes(quotes)(error) == error
