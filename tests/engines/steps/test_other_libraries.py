"""Column-wise steps of other libraries run once, before the last step's own engine."""

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import gpu_pfi
from gpu_pfi.models.pipelines import split_pipeline
from tests.support.paths import passes
from tests.support.pipeline_cases import fitted, mixed, tree
from tests.support.reference import assert_matches, loop, model_score

pytestmark = pytest.mark.filterwarnings("ignore::Warning:(category_encoders|feature_engine|skrub)")


def few_columns(rng):
    X, signal = mixed(rng)
    return X[["a", "gaps", "city", "size"]], signal


def assert_runs_once(model, device, data=few_columns, n_classes=0, engine="forest"):
    model, X, y = fitted(model, 0, data, n_classes)
    metric = "brier" if n_classes else "mse"
    with passes() as made:
        result = gpu_pfi.permutation_importance(
            model, X, y, metric=metric, n_repeats=1, seed=0, device=device
        )
    assert (result.engine, result.engine_reason) == (engine, None)
    assert [record.kernel != "mixing" for record in made] == [True]
    assert_matches(result, loop(lambda X: model_score(model, X, y, metric), X, n_repeats=1), 1e-7)


@pytest.mark.parametrize(
    "name", ["Binary", "CatBoost", "Count", "Helmert", "OneHot", "Ordinal", "Target"]
)
def test_category_encoders(name, device):
    encoder = getattr(pytest.importorskip("category_encoders"), f"{name}Encoder")
    assert_runs_once(make_pipeline(encoder(cols=["city", "size"]), tree()), device)


def test_settings_of_category_encoders_that_end_the_split():
    encoders = pytest.importorskip("category_encoders")
    fractions = [{"col": "city", "mapping": {"p": 0.5, "q": 1.5}}]
    for step in encoders.OrdinalEncoder(mapping=fractions), encoders.HashingEncoder(max_process=1):
        X, y = few_columns(np.random.default_rng(0))
        assert split_pipeline(make_pipeline(step.fit(X, y), tree()), X.columns).reason


def test_feature_engine(device):
    pytest.importorskip("feature_engine")
    from feature_engine import creation, encoding, imputation, outliers, selection, wrappers

    steps = (
        imputation.AddMissingIndicator(),
        imputation.MeanMedianImputer(),
        outliers.Winsorizer("quantiles", "both", add_indicators=True, variables=["a"]),
        creation.CyclicalFeatures(["a"]),
        encoding.RareLabelEncoder(n_categories=2, variables=["city"]),
        encoding.MeanEncoder(["city"]),
        wrappers.SklearnTransformerWrapper(OneHotEncoder(sparse_output=False), ["size"]),
        selection.DropFeatures(["a_cos"]),
    )
    assert_runs_once(make_pipeline(*steps, tree()), device)
    X, _ = few_columns(np.random.default_rng(0))
    drawing = make_pipeline(imputation.RandomSampleImputer().fit(X), tree())
    assert "RandomSampleImputer" in split_pipeline(drawing, X.columns).reason


@pytest.mark.filterwarnings("ignore:Found unknown categories")
def test_skrub(device):
    skrub = pytest.importorskip("skrub")

    def with_dates(rng):
        X, signal = mixed(rng)
        days = pd.Timestamp("2020") + pd.to_timedelta((40 * signal).round(), "D")
        return X[["a", "city", "note"]].assign(day=days.strftime("%Y-%m-%d")), signal

    vectorizer = skrub.TableVectorizer(high_cardinality=skrub.StringEncoder(3, random_state=0))
    assert_runs_once(make_pipeline(skrub.Cleaner(), vectorizer, tree()), device, with_dates)
    X, _ = with_dates(np.random.default_rng(0))
    own = skrub.TableVectorizer(numeric=FunctionTransformer(lambda d: d.rank())).fit(X[["a"]])
    assert "has a function" in split_pipeline(make_pipeline(own, tree()), ["a"]).reason


@pytest.mark.parametrize("middle", [[], [PCA(2)]])
def test_samplers_are_skipped(middle, device):
    pytest.importorskip("imblearn")
    from imblearn import over_sampling, pipeline

    def numbers(rng):
        X, signal = mixed(rng)
        return X[["a", "b", "c"]], signal

    sampler = over_sampling.SMOTE(random_state=0)
    model = pipeline.make_pipeline(StandardScaler(), sampler, *middle, LogisticRegression())
    assert_runs_once(model, device, numbers, 2, "linear")
