"""cuML keeps its forests in Treelite's format, which can be read and run with no GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from gpu_pfi.errors import EngineFailure
from gpu_pfi.models.readers.cuml import _read_forest

treelite = pytest.importorskip("treelite")

X = np.random.default_rng(0).normal(size=(40, 3))


def margins(forest, row):
    total = 0
    for node in forest.roots:
        while forest.column[node] >= 0:
            left = row[forest.column[node]] <= forest.threshold[node]
            node = (forest.left if left else forest.right)[node]
        total = total + forest.leaf_values[node]
    return total / forest.divisor


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_the_form_predicts_as_treelite_does(n_classes):
    kind = RandomForestClassifier if n_classes else RandomForestRegressor
    y = X[:, 0].argsort().argsort() * (n_classes or 40) // 40
    exported = treelite.sklearn.import_model(kind(3, random_state=0).fit(X, y))
    classes = {"classes_": np.arange(n_classes)} if n_classes else {}
    forest = _read_forest(SimpleNamespace(as_treelite=lambda: exported, **classes))
    expected = treelite.gtil.predict(exported, X)[:, 0, int(n_classes == 2) :]
    assert_allclose([margins(forest, row) for row in X], expected)


def stump(comparison):
    building = treelite.model_builder
    builder = building.ModelBuilder(
        threshold_type="float32",
        leaf_output_type="float32",
        metadata=building.Metadata(1, "kRegressor", True, 1, [1], (1, 1)),
        tree_annotation=building.TreeAnnotation(1, [0], [0]),
        postprocessor=building.PostProcessorFunc("identity"),
        base_scores=[0.0],
    )
    builder.start_tree()
    builder.start_node(0)
    builder.numerical_test(
        0, 0.1, default_left=True, opname=comparison, left_child_key=1, right_child_key=2
    )
    builder.end_node()
    for node in 1, 2:
        builder.start_node(node)
        builder.leaf(float(node))
        builder.end_node()
    builder.end_tree()
    return SimpleNamespace(as_treelite=builder.commit)


def test_rows_are_cast_to_the_dtype_of_the_thresholds():
    forest = _read_forest(stump("<="))
    rows = forest.encode(np.array([[0.1000000016], [0.1000001]]), np.arange(1))
    assert [margins(forest, row)[0] for row in rows] == [1, 2]


def test_another_comparison_is_refused():
    with pytest.raises(EngineFailure, match="unknown kind of split"):
        _read_forest(stump("<"))
