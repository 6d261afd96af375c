"""Small fitted pipelines: `CASES[name](seed)` gives `(model, X, y, engine)`.

Models are fitted on other rows than X, which has missing values and unseen categories.
"""

import warnings

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import feature_selection as selection
from sklearn import preprocessing as prep
from sklearn.compose import (
    ColumnTransformer,
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.feature_extraction import text
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline, make_union
from sklearn.tree import DecisionTreeRegressor

N_FITTED, N_SCORED = 160, 80
NUMBERS = ["a", "b", "c"]
WORDS = ["red", "green", "blue", "fast", "slow", "old", "new", "big"]


def mixed(rng):
    n = N_FITTED + N_SCORED
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=NUMBERS)
    X["gaps"] = np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n))
    X["city"] = rng.choice(list("pqrstu"), n, p=[0.35, 0.3, 0.2, 0.09, 0.03, 0.03])
    X.loc[n - 4 :, "city"] = "unseen"
    X["size"] = pd.Categorical(rng.choice(["S", "M", "L"], n))
    X["note"] = [" ".join(rng.choice(WORDS, 4)) for _ in range(n)]
    signal = 2 * X.a - X.b + X.gaps.fillna(1) + 2 * (X.city == "p") + (X["size"] == "L")
    return X, (signal + X.note.str.count("red")).to_numpy(float)


def dense(rng):
    X = rng.normal(size=(N_FITTED + N_SCORED, 5))
    return X, X @ [2, 0, -1, 0.5, 1]


def with_gaps(rng):
    X, signal = dense(rng)
    X[:, [0, 3]] = np.where(rng.random((len(X), 2)) < 0.2, np.nan, X[:, [0, 3]])
    return X, signal


def mostly_zero(rng):
    X = dense(rng)[0].clip(0.3) - 0.3
    return sparse.csr_matrix(X), X @ [4, 0, -2, 1, 2]


def lone_text(rng):
    X, _ = mixed(rng)
    return X.note, X.note.str.count("red").to_numpy(float)


def fitted(model, seed, data, n_classes=0):
    rng = np.random.default_rng(seed)
    X, signal = data(rng)
    y = signal + 0.3 * rng.normal(size=len(signal))
    if n_classes:
        y = np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes))
    rows = getattr(X, "iloc", X)
    # Defaults differ between versions of scikit-learn, which announces each change.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model.fit(rows[:N_FITTED], y[:N_FITTED])
    return model, rows[N_FITTED:], y[N_FITTED:]


CASES = {}


def case(engine, data, n_classes=0):
    def register(build):
        CASES[build.__name__] = lambda seed: (*fitted(build(), seed, data, n_classes), engine)
        return build

    return register


def tree():
    return DecisionTreeRegressor(max_depth=6, random_state=0)


def forest():
    return RandomForestClassifier(5, max_depth=5, random_state=0)


def one_hot(**options):
    return prep.OneHotEncoder(handle_unknown="ignore", **options)


def usual_columns(**options):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), prep.StandardScaler())
    return make_column_transformer(
        (numbers, ["gaps", "b", "a"]), (one_hot(sparse_output=False), ["city", "size"]), **options
    )


@case("forest", mixed, n_classes=2)
def one_hot_forest():
    return make_pipeline(usual_columns(), forest())


@case("linear", mixed, n_classes=3)
def pandas_output():
    return make_pipeline(usual_columns(), LogisticRegression()).set_output(transform="pandas")


@case("stacked", mixed)
def one_hot_neighbours():
    return make_pipeline(usual_columns(), KNeighborsRegressor(metric="cosine"))


@case("linear", mixed)
def infrequent_and_dropped_categories():
    rare = prep.OneHotEncoder(min_frequency=12, handle_unknown="infrequent_if_exist")
    columns = make_column_transformer(
        (rare, ["city", "size"]),
        (prep.OneHotEncoder(drop="first", max_categories=2), ["size"]),
        ("passthrough", NUMBERS),
        sparse_threshold=1,
    )
    return make_pipeline(columns, Ridge())


@case("forest", mixed)
def ordinal_boosting():
    ordinal = prep.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    columns = make_column_transformer(
        (ordinal, ["size", "city"]), ("drop", "note"), remainder="passthrough"
    )
    return make_pipeline(columns, HistGradientBoostingRegressor(max_iter=8, min_samples_leaf=5))


@case("forest", mixed, n_classes=3)
def target_encoding():
    columns = make_column_transformer(
        (prep.TargetEncoder(), ["city", "size"]), ("passthrough", [0])
    )
    return make_pipeline(columns, forest())


@case("linear", mixed)
def every_selector():
    columns = ColumnTransformer(
        [
            ("names", prep.MinMaxScaler(), slice("a", "b")),
            ("positions", prep.RobustScaler(), slice(1, 3)),
            ("mask", MissingIndicator(features="all"), np.arange(7) == 3),
            ("negative", one_hot(), [-2, -3]),
            ("callable", prep.Binarizer(), make_column_selector("^[ac]$")),
            ("empty", prep.StandardScaler(), []),
            ("dropped", "drop", ["note"]),
        ],
        transformer_weights={"names": 3.0},
    )
    return Pipeline([("columns", columns), ("nothing", "passthrough"), ("last", Ridge())])


@case("linear", mixed)
def columns_after_columns():
    second = make_column_transformer(
        (prep.SplineTransformer(include_bias=False), ["b", "a"]), remainder=prep.MaxAbsScaler()
    )
    first = usual_columns(verbose_feature_names_out=False).set_output(transform="pandas")
    return make_pipeline(first, second, Ridge())


@case("linear", mixed, n_classes=2)
def text_among_numbers():
    columns = make_column_transformer(
        (text.TfidfVectorizer(ngram_range=(1, 2)), "note"),
        (text.HashingVectorizer(n_features=16), "note"),
        (prep.StandardScaler(), NUMBERS),
    )
    return make_pipeline(columns, LogisticRegression())


@case("linear", mixed)
def mixing_within_one_column():
    topics = make_pipeline(
        text.CountVectorizer(), text.TfidfTransformer(), TruncatedSVD(3, random_state=0)
    )
    powers = make_pipeline(prep.PolynomialFeatures(3), prep.StandardScaler())
    return make_pipeline(make_column_transformer((topics, "note"), (powers, ["a"])), Ridge())


@case("linear", lone_text, n_classes=2)
def text_alone():
    return make_pipeline(text.TfidfVectorizer(), LogisticRegression())


@case("forest", with_gaps)
def union_of_imputer_and_indicator():
    union = FeatureUnion(
        [
            ("filled", SimpleImputer(strategy="median")),
            ("gaps", MissingIndicator()),
            ("dropped", "drop"),
            ("raw", "passthrough"),
        ],
        transformer_weights={"filled": 2},
    )
    return make_pipeline(union, tree())


@case("linear", dense)
def bins_and_splines():
    union = make_union(
        prep.KBinsDiscretizer([2, 3, 4, 5, 3], strategy="uniform"),
        prep.KBinsDiscretizer(3, encode="ordinal", strategy="uniform"),
        prep.SplineTransformer(n_knots=3),
    )
    return make_pipeline(union, Ridge())


@case("linear", with_gaps)
def steps_that_write_in_place():
    return make_pipeline(
        prep.StandardScaler(copy=False),
        SimpleImputer(copy=False),
        prep.PowerTransformer(copy=False),
        prep.QuantileTransformer(n_quantiles=20, copy=False),
        prep.FunctionTransformer(np.log1p),
        Ridge(),
    )


@case("forest", dense)
def selectors():
    return make_pipeline(
        selection.VarianceThreshold(),
        selection.SelectKBest(selection.f_regression, k=4),
        selection.RFE(Ridge(), n_features_to_select=3),
        selection.SelectFromModel(Ridge(), threshold="median"),
        tree(),
    )


@case("linear", mostly_zero, n_classes=2)
def sparse_input():
    return make_pipeline(prep.MaxAbsScaler(copy=False), LogisticRegression())


@case("linear", with_gaps)
def searches_and_nesting():
    inner = GridSearchCV(make_pipeline(prep.StandardScaler(), Ridge()), {"ridge__alpha": [9]}, cv=2)
    return GridSearchCV(make_pipeline(make_pipeline(SimpleImputer()), inner), {}, cv=2)


@case("forest", dense)
def search_alone():
    return GridSearchCV(tree(), {"max_depth": [2, 4]}, cv=2)


@case("linear", with_gaps)
def mixing_after_scaling():
    return make_pipeline(SimpleImputer(), prep.StandardScaler(), PCA(3), Ridge())


@case("stacked", mixed)
def function_after_encoding():
    centre_each_row = prep.FunctionTransformer(lambda X: X - X.mean(axis=1, keepdims=True))
    return make_pipeline(usual_columns(), centre_each_row, tree())


@case("stacked", dense)
def mixing_first():
    return make_pipeline(prep.PolynomialFeatures(2), prep.StandardScaler(), Ridge())


@case("linear", mixed)
def mixing_in_a_branch():
    columns = make_column_transformer((KNNImputer(), ["a", "gaps"]), (one_hot(), ["city"]))
    return make_pipeline(columns, Ridge())


@case("linear", dense)
def transformed_target():
    inner = make_pipeline(prep.StandardScaler(), Ridge())
    return TransformedTargetRegressor(inner, func=np.arcsinh, inverse_func=np.sinh)


@case("linear", dense)
def transformed_target_last():
    last = TransformedTargetRegressor(Ridge(), func=np.arcsinh, inverse_func=np.sinh)
    return make_pipeline(prep.StandardScaler(), last)


def frozen(seed):
    model, X, y, engine = CASES["one_hot_forest"](seed)
    return FrozenEstimator(model), X, y, engine


CASES["frozen"] = frozen
