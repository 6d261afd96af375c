import dataclasses
import html
import pickle
import statistics

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_pfi.results import Comparison
from tests.support.results import KINDS, make_auc, make_result, make_withheld, random_scores


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_score", [False, True])
def test_tables_follow_the_definitions(kind, is_score):
    scores = random_scores(8)
    result = make_auc(scores) if is_score else make_result(scores, baseline=0.8)
    assert result.importances.min() < 0 < result.importances.max()

    def value(score):
        before, after = (1 - 0.8, 1 - score) if is_score else (0.8, score)
        change = after - before
        return {"difference": change, "ratio": after / before, "absolute": abs(change)}[kind]

    runs = {f"x{i}": [value(score) for score in row] for i, row in enumerate(scores.tolist())}
    means = {name: statistics.mean(values) for name, values in runs.items()}
    effects = {name: mean - (kind == "ratio") for name, mean in means.items()}
    sizes = [abs(effect) for effect in effects.values()]
    frame = result.to_frame(kind)
    assert list(frame.columns) == ["importance", "std", "scaled", "percentage"]
    assert list(frame.index) == sorted(means, key=means.get, reverse=True)
    for name, mean in means.items():
        std, effect = statistics.pstdev(runs[name]), effects[name]
        assert_allclose(
            frame.loc[name], [mean, std, effect / max(sizes), 100 * abs(effect) / sum(sizes)]
        )


def test_arrays_keep_the_order_asked_for():
    result = make_result([[2, 4], [7, 11]])
    assert_array_equal(result.importances, [[0, 2], [5, 9]])
    assert_array_equal(result.importances_mean, [1, 7])
    assert_array_equal(result.importances_std, [1, 2])


@pytest.mark.parametrize("greater_is_better", [False, True])
@pytest.mark.parametrize("baseline", [0.0, -0.0])
def test_no_change_gives_plain_zeros(greater_is_better, baseline):
    result = make_result([[0.0], [-0.0]], baseline=baseline, greater_is_better=greater_is_better)
    for table in (result.importances, result.to_frame().to_numpy(), result.varimp().to_numpy()):
        assert_array_equal(table, 0)
        assert not np.signbit(table).any()


def test_ratio_with_no_baseline_loss_is_one_or_infinite():
    frame = make_auc([[1, 1], [0.5, 0.6], [1, 0.9]], baseline=1.0).to_frame("ratio")
    assert frame["importance"].to_dict() == {"x0": 1, "x1": np.inf, "x2": np.inf}
    assert frame["percentage"].sum() == 100
    assert not frame.isna().any(axis=None)


def test_ratio_needs_a_best_value():
    result = make_auc([[0.5]], best=None, metric="profit")
    with pytest.raises(ValueError, match=r"'profit'.*kind='difference'"):
        result.to_frame("ratio")


def test_ratio_of_an_error_that_is_negative_is_refused():
    for result in make_result([[-1]], baseline=-2.0), make_result([[-3]], baseline=1.0):
        with pytest.raises(ValueError, match=r"negative loss.*kind='difference'"):
            result.to_frame("ratio")
        assert result.to_frame("difference")["importance"].item() in (1, -4)


@pytest.mark.parametrize("baseline", [1 - 2e-16, 1 + 2e-16])
def test_a_perfect_score_is_perfect_despite_rounding(baseline):
    frame = make_auc([[1 + 4e-16], [1 - 4e-16], [0.9]], baseline=baseline).to_frame("ratio")
    assert frame["importance"].to_dict() == {"x0": 1, "x1": 1, "x2": np.inf}


def test_a_score_of_nan_leaves_the_other_features_alone():
    result = make_result([[3], [np.nan], [5], [2]])
    for kind in KINDS:
        frame = result.to_frame(kind)
        assert_allclose(frame["percentage"], [75, 25, 0, np.nan])
        assert list(Comparison({"a": result}).to_frame(kind).index) == ["x2", "x0", "x3", "x1"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_withheld_interval_is_nan_in_each_kind(kind):
    frame = make_withheld().to_frame(kind)
    assert frame.loc["x1"].isna().tolist() == [False] * 4 + [True] * 2
    assert frame.loc["x0"].notna().all()


def test_forms_say_why_intervals_are_withheld():
    result, line = (
        make_withheld(9),
        "No interval for x1, x2, x3, x4, x5 and 3 more: Too <few> rows.",
    )
    assert line in repr(result)
    assert html.escape(line) in result._repr_html_()
    assert "no interval for 8 features" in repr(Comparison({"a": result}))


def test_a_ratio_has_its_own_interval():
    fields = {"interval": np.array([[0.5, 1.5]]), "ratio_interval": np.array([[1.1, 1.9]])}
    frame = make_result([[3]], confidence=0.95, **fields).to_frame("ratio")
    assert_allclose(frame[["lower", "upper"]], [[1.1, 1.9]])


def test_a_stored_result_may_lack_the_newer_fields():
    result = make_result([[3]], interval=np.array([[0.5, 1.5]]), confidence=0.95)
    del vars(result)["interval_reasons"], vars(result)["ratio_interval"]
    stored = pickle.loads(pickle.dumps(result))
    assert "No interval" not in repr(stored)
    assert_allclose(stored.to_frame("ratio")[["lower", "upper"]], [[1.25, 1.75]])


def test_unknown_kind_is_refused_with_the_nearest():
    for source in (make_result([[3]]), Comparison({})):
        with pytest.raises(ValueError, match="Did you mean 'ratio'"):
            source.to_frame("ratios")


@pytest.mark.parametrize(
    ("kind", "bounds"),
    [
        ("difference", [[0.5, 1.5], [-0.5, 0.25], [-2.5, -0.5]]),
        ("ratio", [[1.25, 1.75], [0.75, 1.125], [0, 0.75]]),
        ("absolute", [[0.5, 1.5], [0, 1], [0.5, 2.5]]),
    ],
)
def test_intervals_bracket_each_kind(kind, bounds):
    interval = np.array([[0.5, 1.5], [-0.5, 0.25], [-2.5, -0.5]])
    result = make_result([[3, 3], [1, 3], [0.5, 0.5]], interval=interval, confidence=0.95)
    frame = result.to_frame(kind).sort_index()
    assert_allclose(frame[["lower", "upper"]], bounds)
    assert frame["importance"].between(frame["lower"], frame["upper"]).all()


def test_varimp_of_one_repeat_has_shares_of_magnitudes():
    table = make_result([[2.5], [0.5]]).varimp()
    assert table.index.name == "Variable"
    assert list(table.index) == ["x1", "x0"]
    assert list(table.columns) == ["Relative Importance", "Scaled Importance", "Percentage"]
    assert_allclose(table, [[1.5, 1, 0.75], [0.5, 1 / 3, 0.25]])


def test_varimp_of_several_repeats_is_sorted_by_the_first():
    table = make_result([[3, 20], [0, 2]]).varimp()
    assert list(table.columns) == ["Run 1", "Run 2"]
    assert_array_equal(table, [[2, 0], [1, 18]])


@pytest.mark.parametrize("features", [[("a", 1), ("a", 2)], [1, 2.5], ["a", None], [0, 1]])
def test_any_hashable_names_a_feature(features):
    result = make_result([[4], [3]], features)
    for table in (result.to_frame(), result.varimp(), Comparison({"m": result}).to_frame()):
        assert table.index.nlevels == 1
        assert list(map(repr, table.index)) == list(map(repr, features))


def test_results_are_frozen_and_pickle():
    result = make_result(random_scores(3))
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.baseline = 0
    comparison = Comparison({"a": result}, {"b": "one row"}, by="subgroup")
    copy = pickle.loads(pickle.dumps(comparison))
    assert copy.to_frame().equals(comparison.to_frame())
    assert (copy.by, copy.skipped) == ("subgroup", {"b": "one row"})


def test_text_and_notebook_forms_say_how_it_ran():
    result = make_result(random_scores(3), engine="stacked", engine_reason="it is a function")
    for form in (repr(result), result._repr_html_()):
        for fact in ("mse", "baseline 2", "1,234 rows", "5 repeats", "stacked", "cpu", "function"):
            assert fact in form
    assert "exact" in repr(make_result([[3]], exact=True))


def test_forms_stay_short():
    result = make_result(random_scores(500))
    for source in (result, Comparison(dict.fromkeys(range(200), result), by="step")):
        assert len(repr(source).splitlines()) < 40
        assert "480 more features" in repr(source)
        assert source._repr_html_().count("<tr") < 30


def test_notebook_forms_escape_every_name():
    name = "<b>é</b>"
    result = make_result([[3]], [name], metric=name, pos_label=name, engine_reason=name)
    per_metric = Comparison({(name, name): result}, per_metric=True)
    for source in (result, Comparison({name: result}, {name: name}), per_metric):
        assert "<b>" not in source._repr_html_()
        assert html.escape(name) in source._repr_html_()


def test_comparison_is_a_read_only_copy():
    results = {"a": make_result([[3]])}
    comparison = Comparison(results, {"b": "it has one row"})
    results.clear()
    assert list(comparison) == ["a"]
    assert "b" not in comparison
    with pytest.raises(KeyError, match="it has one row"):
        comparison["b"]
    for mapping in (comparison, comparison.skipped):
        with pytest.raises(TypeError):
            mapping["c"] = None


def test_comparison_aligns_different_features():
    first, second = make_result([[3], [6]], ["a", "b"]), make_result([[8], [2]], ["b", "c"])
    frame = Comparison({("m", 1): first, ("m", 2): second}).to_frame("ratio")
    assert list(frame.columns) == [("m", 1), ("m", 2)]
    assert frame.columns.nlevels == 1
    assert list(frame.index) == ["b", "a", "c"]
    assert_array_equal(frame, [[3, 4], [1.5, np.nan], [np.nan, 1]])


def test_comparison_per_metric_has_two_levels_of_columns():
    results = {("old", "mse"): make_result([[3]]), ("old", "auc"): make_auc([[0.6]])}
    frame = Comparison(results, per_metric=True).to_frame()
    assert frame.columns.names == ["model", "metric"]
    assert_allclose(frame["old"].loc["x0", ["mse", "auc"]], [1, 0.2])


@pytest.mark.parametrize("per_metric", [False, True])
def test_comparison_may_be_empty(per_metric):
    history = Comparison({}, by="step", per_metric=per_metric)
    assert history.to_frame().shape == (0, 0)
    assert "0 results" in repr(history)
    assert "0 results" in history._repr_html_()
    with pytest.raises(ValueError, match="nothing to plot"):
        history.plot()


def test_a_comparison_takes_each_steps_several_metrics():
    first, second = make_result([[3]]), make_auc([[0.6]])
    step = Comparison({"mse": first, "auc": second}, by="metric")
    history = Comparison({1: step, 2: step}, by="step")
    assert history.per_metric and history[2, "auc"] is second
    assert history.to_frame().columns.tolist() == [(1, "mse"), (1, "auc"), (2, "mse"), (2, "auc")]
    for results in [first], {1: first, 2: step}, {1: history}, {1: 0.5}:
        with pytest.raises(TypeError, match="results must be a dict of each label to a Result"):
            Comparison(results)
