import pytest
from hypothesis import given
from hypothesis import strategies as st

from prisme_hf import PrismeError
from prisme_hf.tasks.metrics import Scorer, macro_f1, span_scores, token_f1

METRIC_SCRIPT = """
import datasets
import evaluate


class Longest(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": text})
        return evaluate.MetricInfo("", "", features)

    def _compute(self, predictions, references):
        return {"letters": max(map(len, predictions)), "each": list(map(len, predictions))}
"""


@pytest.mark.parametrize(
    ("prediction", "reference", "f1"),
    [("April 6th", "6th of april", 0.8), ("-3", "3", 0), ("a a b", "a c", 0.4), (None, "a", 0)],
)
def test_token_f1(prediction, reference, f1):
    assert token_f1(prediction, reference) == pytest.approx(f1)


@given(st.text("ab ").filter(str.strip), st.text("ab "))
def test_token_f1_is_a_symmetric_share(a, b):
    assert 0 <= token_f1(a, b) == token_f1(b, a) <= token_f1(a, a) == 1


def test_an_evaluate_metric_is_loaded_by_name_and_sees_the_whole_set(tmp_path):
    (tmp_path / "longest").mkdir()
    (tmp_path / "longest/longest.py").write_text(METRIC_SCRIPT)
    scorer = Scorer([str(tmp_path / "longest"), lambda p, r: p == r, "token_f1"])
    measured = scorer(["a", "abc"], ["a", "b"])
    assert measured == ({"longest.letters": 3, "lambda": 0.5}, {"lambda": [1, 0]})


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([lambda p, r: 1 / 0], "lambda failed: ZeroDivisionError"),
        ([lambda p, r: float("nan")], "finite numbers"),
        ([lambda p, r: 0, lambda p, r: 1], "two metrics have one name"),
        (["no-such-metric"], "could not load the metric"),
        ([3], "a metric is a function"),
    ],
)
def test_a_bad_metric_is_named(metrics, message):
    with pytest.raises(PrismeError, match=message):
        Scorer(metrics)(["a"], ["a"])


def test_token_f1_counts_characters_in_a_script_without_spaces():
    assert token_f1("北门地铁 A", "北门地铁站 a") == pytest.approx(10 / 11)


def test_macro_f1_weighs_every_label_alike():
    assert macro_f1(["a", "a", "a", None], ["a", "a", "b", "c"]) == pytest.approx(0.8 / 3)


@pytest.mark.parametrize(
    ("prediction", "references", "scores"),
    [
        ("The Nile.", ["nile"], (1, 1)),
        ("Nia Jordan", ["Nia Sanchez"], (0, 0.5)),
        ("in 1,435 mm", ["standard gauge", "1435 mm"], (0, 0.8)),
        (None, ["an answer"], (0, 0)),
    ],
)
def test_squads_scores_ignore_case_punctuation_and_articles(prediction, references, scores):
    assert span_scores(prediction, references) == pytest.approx(scores)
