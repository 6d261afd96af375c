import io
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_pfi.results import Comparison
from gpu_pfi.results.plots import draw_permuted
from tests.support.results import KINDS, make_auc, make_result, make_withheld, random_scores

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("Agg")
plt = pytest.importorskip("matplotlib.pyplot")

AWKWARD = [r"$a_b$ $\frac$", "<b>bold</b>", "_hidden", "café"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def row_names(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def bar_ends(bars):
    return [bar.get_x() + bar.get_width() for bar in bars]


def spans(lines):
    return [segment[:, 0] for segment in lines.get_segments()]


def rendered_text(ax):
    picture = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(picture, format="svg")
    return [node.text for node in ElementTree.fromstring(picture.getvalue()).findall(".//{*}text")]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("with_interval", [False, True])
def test_bars_show_the_table(kind, with_interval):
    scores = random_scores(6)
    interval = 0.8 - scores.mean(axis=1, keepdims=True) + [-0.1, 0.2]
    result = make_auc(scores, **{"interval": interval, "confidence": 0.9} if with_interval else {})
    frame, ax = result.to_frame(kind), result.plot(kind=kind)
    assert row_names(ax) == list(frame.index)
    assert ax.yaxis_inverted()
    assert_allclose(bar_ends(ax.patches), frame["importance"])
    assert "auc" in ax.get_xlabel()
    if with_interval:
        assert_allclose(spans(ax.collections[0]), frame[["lower", "upper"]])
        assert "90% confidence" in ax.get_xlabel()
    else:
        ends = frame[["importance"]].to_numpy() + np.outer(frame["std"], [-1, 1])
        assert_allclose(spans(ax.collections[0]), ends)
        assert "standard deviation" in ax.get_xlabel()


@pytest.mark.parametrize("kind", KINDS)
def test_a_bar_without_an_interval_has_no_line_and_a_note(kind):
    result = make_withheld()
    for ax in result.plot(kind=kind), Comparison({"a": result}).plot(kind=kind):
        assert_allclose(bar_ends(ax.patches), result.to_frame(kind)["importance"])
        assert len(spans(ax.collections[0])) == 1
        assert "no interval" in ax.get_xlabel()
    assert "no interval" not in result.plot(kind=kind, top=1).get_xlabel()


def test_boxes_show_the_repeats_on_the_axes_given():
    _, ax = plt.subplots()
    assert make_result([[1, 2, 3, 4, 9]]).plot("box", ax=ax) is ax
    assert (ax.patches[0].get_x(), *bar_ends(ax.patches)) == (0, 2)
    assert_array_equal(spans(ax.collections[0]), [[-1, 7]])


def test_many_features_are_cut_and_counted():
    result = make_result(random_scores(500))
    assert "480 left out" in result.plot().get_title("left")
    assert row_names(result.plot(top=3)) == list(result.to_frame().index[:3])
    assert "495 left out" in Comparison({"a": result}).plot(top=5).get_title("left")
    assert len(row_names(make_result(random_scores(25)).plot(top=None))) == 25


def test_long_names_stay_apart_and_inside_the_figure():
    names = [f"{'a' * 40}{middle}{'z' * 40}" for middle in "12"]
    ax = make_result([[4], [3]], names).plot()
    ax.figure.canvas.draw()
    assert len(set(row_names(ax))) == 2
    assert all(label.get_window_extent().x0 >= 0 for label in ax.get_yticklabels())


def test_infinite_ratios_are_marked():
    result = make_result([[1, 2], [0, 0], [0, 1]], baseline=0.0)
    history = Comparison({1: result, 2: result}, by="step")
    for ax in (result.plot(kind="ratio"), result.plot("box", kind="ratio")):
        assert rendered_text(ax).count("∞") == 2
    assert "∞" in rendered_text(history.plot(kind="ratio"))


def test_names_are_shown_as_typed():
    result = make_result(random_scores(4), AWKWARD, metric=AWKWARD[0])
    rows = np.linspace(0, 1, 8)
    for ax in (
        result.plot(),
        Comparison({1: result, 2: result}, by="step").plot(),
        Comparison(dict.fromkeys(AWKWARD, make_result([[3]]))).plot(),
        draw_permuted(np.arange(8) % 4, rows, rows, feature=AWKWARD[0], classes=AWKWARD),
    ):
        assert set(AWKWARD) <= set(rendered_text(ax))


def test_grouped_bars_align_different_features():
    first, second = make_result([[3], [6]], ["a", "b"]), make_result([[8], [1]], ["b", "c"])
    ax = Comparison({"first": first, "second": second}).plot()
    assert row_names(ax) == ["b", "a", "c"]
    assert [bar_ends(bars) for bars in ax.containers] == [[4, 1, 0], [6, 0, -1]]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["first", "second"]


def test_history_is_a_line_for_each_feature():
    ax = Comparison({10: make_result([[3], [4]]), 50: make_result([[5], [9]])}, by="step").plot()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["x1", "x0"]
    assert_array_equal(ax.lines[0].get_xydata(), [[10, 2], [50, 7]])


@pytest.mark.parametrize("by", ["metric", "model", "step"])
def test_each_metric_has_its_own_axes(by):
    results = {"mse": make_result([[300]]), "auc": make_auc([[0.7]])}
    if by != "metric":
        results = {(label, name): result for label in (1, 2) for name, result in results.items()}
    _, ax = plt.subplots()
    assert Comparison(results, by=by, per_metric=by != "metric").plot(ax=ax) is ax
    first, second = (panel.get_xlabel() + panel.get_ylabel() for panel in ax.figure.axes)
    assert "Rise in mse" in first
    assert "Fall in auc" in second


def test_permuted_values_are_drawn_against_the_actual_ones():
    actual, before, after = random_scores(3, 50)
    ax = draw_permuted(actual, before, after, feature="age")
    for points, predicted in zip(ax.collections, (before, after), strict=True):
        assert_array_equal(points.get_offsets(), np.column_stack([actual, predicted]))
    assert "age" in ax.get_title("left")


def test_permuted_probabilities_are_drawn_for_the_classes_present():
    actual, before = np.array([2, 0, 2, 0]), np.array([0.9, 0.6, 0.9, 0.6])
    ax = draw_permuted(actual, before, before / 2, feature=0, classes=np.array(["a", "b", "c"]))
    assert row_names(ax) == ["a", "c"]
    assert_allclose([bar_ends(boxes) for boxes in ax.containers], [[0.6, 0.9], [0.3, 0.45]])


@pytest.mark.parametrize("option", [{"style": "pie"}, {"kind": "x"}, {"top": 0}, {"top": 2.5}])
def test_bad_options_are_named_before_a_figure_opens(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        make_result([[3]]).plot(**option)
    assert not plt.get_fignums()


def test_missing_matplotlib_gives_the_install_command(monkeypatch):
    for module in ("matplotlib", "matplotlib.pyplot"):
        monkeypatch.setitem(sys.modules, module, None)
    result = make_result([[3]])
    for source in (result, Comparison({"a": result}), Comparison({1: result}, by="step")):
        with pytest.raises(ImportError, match="pip install matplotlib"):
            source.plot()


def many(count, by):
    results = [make_result(random_scores(4) + at, baseline=1.0 + at) for at in range(count)]
    return Comparison({f"the {by} ${at}$": each for at, each in enumerate(results)}, by=by)


def assert_apart(ax, labels):
    ax.figure.canvas.draw()
    points = np.array([ax.transData.transform(label.get_position()) for label in labels])
    assert np.hypot(*np.diff(points, axis=0).T).min() > 1.3 * 10 / 72 * ax.figure.dpi


def test_forty_subgroups_are_a_grid_of_the_table():
    comparison = many(40, "subgroup")
    ax, frame = comparison.plot(), comparison.to_frame()
    assert_allclose(ax.images[0].get_array(), frame.T)
    assert row_names(ax) == list(comparison) and set(comparison) <= set(rendered_text(ax))
    assert [label.get_text() for label in ax.get_xticklabels()] == list(frame.index)
    assert ax.figure.get_figheight() < 12 and "Baseline mse: 1 to 40" in ax.get_xlabel()
    assert_apart(ax, ax.get_yticklabels())


def test_forty_named_steps_are_thinned():
    ax = many(40, "step").plot()
    assert len(ax.lines[0].get_xdata()) == 40
    assert_apart(ax, ax.get_xticklabels())


@pytest.mark.parametrize(
    ("metric", "scores", "said"),
    [
        ("auc", [[1, 1], [1, 1]], "auc shows nothing"),
        ("f1_macro", [[1, 1], [1, 0.9]], "only the shuffles that cause mistakes"),
        ("auc", [[0.9, 1], [1, 0.9]], None),
        ("r2", [[1, 1], [1, 0.9]], None),
    ],
)
def test_a_perfect_baseline_is_explained_where_it_hides_features(metric, scores, said):
    result = make_result(scores, metric=metric, baseline=1.0, best=1.0, greater_is_better=True)
    comparison = Comparison({"a": result})
    captions = [each.plot().get_xlabel().replace("\n", " ") for each in (result, comparison)]
    assert all(f"Baseline {metric}: 1" in caption for caption in captions)
    for text in repr(result), result._repr_html_(), repr(comparison), *captions:
        assert (said in text and "logloss" in text) if said else "perfect" not in text
