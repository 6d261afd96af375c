"""Small fitted models with awkward data: `CASES[name](seed)` gives `(model, X, y)`.

The models of `CASES` have a flat form, and those of `UNSUPPORTED` have none. X holds rows that the
model was not fitted on, with zeros, gridded values, values on and beside thresholds, and, where
the library takes them, NaN and unseen categories.
"""

import importlib
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

N_FITTED, N_ROWS = 240, 120
LABELS = np.array(["elm", "ash", "oak", "fir", "yew", "box"])


def numbers(rng, n_rows):
    """Smooth, gridded, mostly zero, two kinds of whole numbers, and a constant."""
    return np.column_stack(
        [
            rng.normal(size=n_rows),
            rng.normal(size=n_rows).round(1),
            rng.normal(size=n_rows) * (rng.random(n_rows) < 0.5),
            rng.integers(6, size=n_rows),
            rng.integers(3, size=n_rows) * 20,
            np.ones(n_rows),
        ]
    )


def targets(rng, X, kind):
    signal = X[:, 0] + X[:, 1] * (X[:, 2] == 0) + X[:, 2] + 2 * (X[:, 3] % 2) - (X[:, 4] == 20)
    signal += rng.normal(scale=0.5, size=len(X)) - 0.7
    return {
        "value": signal,
        "positive": np.exp(signal / 3),
        "fraction": 1 / (1 + np.exp(-signal)),
        "values": np.column_stack([signal, X[:, 1] - signal, X[:, 0]]),
        "binary": (signal > 0).astype(int),
        "classes": np.digitize(signal, [-0.8, 0.8]),
        "names": LABELS[np.digitize(signal, [-0.8, 0.8])],
    }[kind]


def put_on_edges(rng, X, fitted):
    """Libraries split at training values, between them, and just beside zero."""
    for column in range(3):
        values = np.unique(fitted[:, column].astype(np.float32)).astype(np.float64)
        edges = np.concatenate([values, (values[1:] + values[:-1]) / 2])
        chosen = rng.choice(edges, len(X))
        chosen = np.nextafter(chosen, chosen + rng.integers(-1, 2, len(X)))
        chosen[np.abs(chosen) < 1e-30] = 0
        X[:, column] = np.where(rng.random(len(X)) < 0.5, chosen, X[:, column])


def as_categories(X, order):
    frame = pd.DataFrame(X, columns=list("abcdef"))
    for name, labels, step in [("d", np.append(LABELS, "new"), 1), ("e", np.array([7, 3, 5]), 20)]:
        codes = (frame[name] // step).fillna(-1).astype(int)
        column = pd.Categorical.from_codes(codes, labels).remove_unused_categories()
        frame[name] = column.reorder_categories(column.categories.tolist()[::order])
    return frame


def make_data(seed, target="value", data="nan"):
    """`(X_fitted, y_fitted, X, y)`. `data` lists, with spaces between, what X has or is."""
    rng, has = np.random.default_rng(seed), data.split()
    fitted, X = numbers(rng, N_FITTED), numbers(rng, N_ROWS)
    put_on_edges(rng, X, fitted)
    y_fitted, y = targets(rng, fitted, target), targets(rng, X, target)
    if "nan" in has:
        # Two columns meet NaN for the first time in prediction.
        fitted[:, [0, 2, 3]] += np.where(rng.random((N_FITTED, 3)) < 0.15, np.nan, 0)
        X[rng.random(X.shape) < 0.1] = np.nan
    if "marker" in has:
        for each in (fitted, X):
            each[rng.random(each.shape) < 0.1] = -999
    if "tiny" in has:
        tiny = np.outer([1, -1], [1e-36, np.float32(1e-35), 1e-34]).ravel()
        X[:36, 2], X[36:72, 1] = np.tile(tiny, 6), np.tile(tiny, 6)
    if "infinity" in has:
        X[-8:, :2] = rng.choice([-np.inf, np.inf, 1e300], (8, 2))
    if "odd-codes" in has:
        X[:40, 3] = rng.choice([-1, -0.5, -7, 0.5, 1.5, 2.999, 6, 31, 32, 300, 1e9, 1e12], 40)
    if "unseen" in has:
        X[:15, 3] = 6
    if "float32" in has:
        fitted, X = fitted.astype(np.float32), X.astype(np.float32)
    if "integers" in has:
        # Odd whole numbers this large are rounded by a cast to float32.
        fitted, X = ((each * 3).astype(np.int64) + 2**24 for each in (fitted, X))
    if "frame" in has:
        fitted, X = (pd.DataFrame(each, columns=list("abcdef")) for each in (fitted, X))
    if "categories" in has:
        fitted, X = as_categories(fitted, 1), as_categories(X, -1)
    if "text" in has:
        fitted, X = (each.astype({"d": "str"}).where(each.notna()) for each in (fitted, X))
    if "sparse" in has:
        fitted, X = scipy.sparse.csr_matrix(fitted), scipy.sparse.csr_matrix(X)
        X.data[::7] = 0  # a stored zero is not an absent entry
    return fitted, y_fitted, X, y


def case(fit, target="value", data="nan"):
    def build(seed):
        fitted, y_fitted, X, y = make_data(seed, target, data)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # short fits do not converge
            return fit(fitted, y_fitted, seed), X, y

    return build


def then(build, change):
    """A case whose fitted model is changed in place, or replaced by what `change` returns."""

    def changed(seed):
        model, X, y = build(seed)
        replacement = change(model)
        return model if replacement is None else replacement, X, y

    return changed


def noisy_evaluation(X, y):
    """An evaluation set that soon stops improving."""
    return X, np.where(np.arange(len(y)) % 2, y, y[::-1])


def xgboost(name, target="value", data="nan", **options):
    def fit(X, y, seed):
        defaults = {"n_estimators": 8, "max_depth": 4, "n_jobs": 1, "random_state": seed}
        model = getattr(pytest.importorskip("xgboost"), name)(**defaults | options)
        if "early_stopping_rounds" in options:
            model.fit(X, y, eval_set=[noisy_evaluation(X, y)], verbose=False)
            assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
            return model
        return model.fit(X, y, **({"qid": np.arange(len(y)) // 20} if "Ranker" in name else {}))

    return case(fit, target, data)


def xgboost_booster(target="value", data="nan", margin=False, **parameters):
    def fit(X, y, seed):
        library = pytest.importorskip("xgboost")
        rows = library.DMatrix(X, y, enable_categorical=True, base_margin=y / 2 if margin else None)
        if parameters.get("objective") == "survival:aft":
            rows.set_info(label_lower_bound=y, label_upper_bound=y)
        return library.train({"max_depth": 4, "nthread": 1, "seed": seed} | parameters, rows, 8)

    return case(fit, target, data)


def lightgbm(name, target="value", data="nan tiny infinity", fit_options=(), **options):
    def fit(X, y, seed):
        library = pytest.importorskip("lightgbm")
        defaults = {"n_estimators": 8, "num_leaves": 12, "min_child_samples": 4, "n_jobs": 1}
        defaults |= {"min_data_per_group": 4, "cat_smooth": 1, "verbose": -1, "random_state": seed}
        model = getattr(library, name)(**defaults | options)
        return model.fit(X, y, **dict(fit_options))

    return case(fit, target, data)


def lightgbm_stopped_early(X, y, seed):
    library = pytest.importorskip("lightgbm")
    booster = library.train(
        {"verbose": -1, "num_threads": 1, "learning_rate": 0.5, "seed": seed},
        library.Dataset(X, y),
        40,
        valid_sets=[library.Dataset(*noisy_evaluation(X, y))],
        callbacks=[library.early_stopping(3, verbose=False)],
        keep_training_booster=True,
    )
    assert booster.best_iteration < booster.num_trees()
    return booster


def lightgbm_chain(X, y, seed):
    """Each split peels off one row, so the tree is about 70 deep."""
    X = X.copy()
    X[:, :2] = np.linspace(-2, 2, len(X))[:, None]
    parameters = {"num_leaves": 72, "min_data_in_leaf": 1, "min_data_in_bin": 1, "verbose": -1}
    parameters |= {"boost_from_average": False, "num_threads": 1}
    library = pytest.importorskip("lightgbm")
    growing = (-1.5) ** (np.arange(len(X)) - len(X) + 40.0)
    return library.train(parameters, library.Dataset(X[:, :1].repeat(6, axis=1), growing), 1)


def catboost(name, target="value", data="nan infinity", **options):
    def fit(X, y, seed):
        defaults = {"iterations": 8, "depth": 4, "thread_count": 1, "random_seed": seed}
        defaults |= {"verbose": 0, "allow_writing_files": False}
        return getattr(pytest.importorskip("catboost"), name)(**defaults | options).fit(X, y)

    return case(fit, target, data)


def sklearn(module, name, target="value", data="nan", **options):
    def fit(X, y, seed):
        model = getattr(importlib.import_module(f"sklearn.{module}"), name)()
        known = model.get_params()
        if not options.keys() <= known.keys():
            pytest.skip("this version of scikit-learn lacks an option")
        defaults = {"n_estimators": 6, "random_state": seed}
        if name.startswith("Hist"):
            defaults |= {"max_iter": 8, "min_samples_leaf": 4}
        chosen = {key: value for key, value in defaults.items() if key in known} | options
        return model.set_params(**{k: v() if callable(v) else v for k, v in chosen.items()}).fit(
            X, y
        )

    return case(fit, target, data)


def estimator(module, name, **options):
    return lambda: getattr(importlib.import_module(f"sklearn.{module}"), name)(**options)


def squared_error(y, predicted):
    return predicted - y, np.ones_like(predicted)


def as_subclass(model):
    class Shifted(type(model)):
        def predict(self, X):
            return super().predict(X) * 2

    model.__class__ = Shifted


def patch_predict(model):
    plain = model.predict
    model.predict = lambda X, **options: plain(X, **options) * 2


xgb_regressor, xgb_classifier = partial(xgboost, "XGBRegressor"), partial(xgboost, "XGBClassifier")
lgb_regressor = partial(lightgbm, "LGBMRegressor")
lgb_classifier = partial(lightgbm, "LGBMClassifier")
cat_regressor = partial(catboost, "CatBoostRegressor")
cat_classifier = partial(catboost, "CatBoostClassifier")
tree, ensemble = partial(sklearn, "tree"), partial(sklearn, "ensemble")
boosting_regressor = partial(ensemble, "GradientBoostingRegressor", data="")
boosting_classifier = partial(ensemble, "GradientBoostingClassifier", data="")
hist_regressor = partial(ensemble, "HistGradientBoostingRegressor", data="nan infinity")
hist_classifier = partial(ensemble, "HistGradientBoostingClassifier", data="nan infinity")
linear = partial(sklearn, "linear_model", data="")

VECTOR_LEAVES = {"multi_strategy": "multi_output_tree"}
DART = {"booster": "dart", "rate_drop": 0.4}
BAGGED = {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1}
CODED = {"feature_types": list("qqqccq"), "enable_categorical": True}

CASES = {
    "xgboost-regressor": xgb_regressor(),
    "xgboost-float32": xgb_regressor(data="nan float32"),
    "xgboost-integers": xgb_regressor(data="integers"),
    "xgboost-frame": xgb_regressor(data="nan frame"),
    "xgboost-binary": xgb_classifier("binary"),
    "xgboost-base-score": xgb_classifier("binary", base_score=0.1),
    "xgboost-logitraw": xgb_classifier("binary", objective="binary:logitraw"),
    "xgboost-hinge": xgb_classifier("binary", objective="binary:hinge"),
    "xgboost-multiclass": xgb_classifier("classes"),
    "xgboost-softmax": xgb_classifier("classes", objective="multi:softmax"),
    "xgboost-two-class-softmax": xgb_classifier("binary", objective="multi:softmax", num_class=2),
    "xgboost-targets": xgb_regressor("values"),
    "xgboost-vector-leaves": xgb_regressor("values", **VECTOR_LEAVES),
    "xgboost-vector-classes": xgb_classifier("classes", **VECTOR_LEAVES),
    "xgboost-dart": xgb_regressor(**DART),
    "xgboost-dart-classes": xgb_classifier("classes", **DART),
    "xgboost-random-forest": xgboost("XGBRFRegressor"),
    "xgboost-random-forest-classes": xgboost("XGBRFClassifier", "classes"),
    "xgboost-ranker": xgboost("XGBRanker", "classes"),
    "xgboost-early-stopping": xgb_regressor(n_estimators=40, early_stopping_rounds=3),
    "xgboost-early-stopping-parallel": xgb_classifier(
        "classes", n_estimators=40, early_stopping_rounds=3, num_parallel_tree=2, subsample=0.7
    ),
    "xgboost-pruned": xgb_regressor(tree_method="exact", gamma=8, max_depth=6),
    "xgboost-stumps": xgb_regressor(gamma=1e9),
    "xgboost-many-trees": xgb_regressor(n_estimators=140, max_depth=1),
    "xgboost-missing-marker": xgb_regressor(data="nan marker", missing=-999),
    "xgboost-missing-zero": xgb_regressor(data="nan frame", missing=0),
    "xgboost-sparse": xgb_regressor(data="nan sparse"),
    "xgboost-categories": xgb_regressor(data="nan categories", enable_categorical=True),
    "xgboost-one-hot-splits": xgb_classifier(
        "binary", "nan categories", enable_categorical=True, max_cat_to_onehot=10
    ),
    "xgboost-category-codes": xgb_regressor(data="nan odd-codes", **CODED),
    "xgboost-custom-objective": xgb_regressor(objective=squared_error),
    "xgboost-quantile": xgb_regressor(objective="reg:quantileerror", quantile_alpha=0.3),
    "xgboost-quantiles": xgb_regressor(
        objective="reg:quantileerror", quantile_alpha=[0.48, 0.5, 0.52]
    ),
    "xgboost-reg:logistic": xgb_regressor("fraction", objective="reg:logistic"),
    **{
        f"xgboost-{objective}": xgb_regressor("positive", objective=objective)
        for objective in (
            *("reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror", "reg:gamma"),
            *("reg:tweedie", "count:poisson", "survival:cox"),
        )
    },
    "xgboost-booster": xgboost_booster(),
    "xgboost-booster-binary": xgboost_booster("binary", objective="binary:logistic"),
    "xgboost-booster-softprob": xgboost_booster("classes", objective="multi:softprob", num_class=3),
    "xgboost-booster-softmax": xgboost_booster("classes", objective="multi:softmax", num_class=3),
    "xgboost-booster-aft": xgboost_booster("positive", objective="survival:aft"),
    "xgboost-booster-categories": xgboost_booster(data="nan categories"),
    "xgboost-booster-base-margin": xgboost_booster(margin=True),
    "xgboost-booster-past-best-iteration": then(
        xgb_regressor(n_estimators=40, early_stopping_rounds=3), lambda model: model.get_booster()
    ),
    "lightgbm-regressor": lgb_regressor(),
    "lightgbm-float32": lgb_regressor(data="nan tiny float32"),
    "lightgbm-integer-array": lgb_regressor(data="integers"),
    "lightgbm-integer-frame": lgb_regressor(data="integers frame"),
    "lightgbm-binary": lgb_classifier("binary"),
    "lightgbm-sigmoid": lgb_classifier("binary", sigmoid=0.7),
    "lightgbm-multiclass": lgb_classifier("names"),
    "lightgbm-one-against-all": lgb_classifier("classes", objective="multiclassova", sigmoid=1.5),
    "lightgbm-sqrt": lgb_regressor(reg_sqrt=True),
    "lightgbm-dart": lgb_regressor(boosting_type="dart", drop_rate=0.5, skip_drop=0),
    "lightgbm-random-forest": lgb_regressor(**BAGGED),
    "lightgbm-random-forest-classes": lgb_classifier("classes", **BAGGED),
    "lightgbm-ranker": lightgbm("LGBMRanker", "classes", fit_options={"group": [20] * 12}),
    "lightgbm-zero-as-missing": lgb_regressor(zero_as_missing=True),
    "lightgbm-nothing-missing": lgb_regressor(use_missing=False),
    "lightgbm-stumps": lgb_regressor(min_split_gain=1e9),
    "lightgbm-sparse": lgb_regressor(data="nan sparse"),
    "lightgbm-categories": lgb_classifier("binary", "nan unseen categories"),
    "lightgbm-category-codes": lgb_regressor(
        data="nan odd-codes", fit_options={"categorical_feature": [3, 4]}
    ),
    "lightgbm-custom-objective": lgb_regressor(objective=squared_error),
    **{
        f"lightgbm-{objective}": lgb_regressor("fraction", objective=objective)
        for objective in (
            *("regression_l1", "huber", "fair", "quantile", "mape", "poisson", "gamma"),
            *("tweedie", "cross_entropy", "cross_entropy_lambda"),
        )
    },
    "lightgbm-booster-binary": then(lgb_classifier("binary"), lambda model: model.booster_),
    "lightgbm-booster-classes": then(lgb_classifier("classes"), lambda model: model.booster_),
    "lightgbm-booster-best-iteration": case(lightgbm_stopped_early),
    "lightgbm-booster-deep": case(lightgbm_chain, data=""),
    "catboost-regressor": cat_regressor(),
    "catboost-frame": cat_regressor(data="nan frame", ignored_features=[1]),
    "catboost-sparse": cat_regressor(data="nan sparse"),
    "catboost-nan-max": cat_regressor(nan_mode="Max"),
    "catboost-poisson": cat_regressor("positive", loss_function="Poisson"),
    "catboost-tweedie": cat_regressor("positive", loss_function="Tweedie:variance_power=1.5"),
    "catboost-targets": cat_regressor("values", loss_function="MultiRMSE"),
    "catboost-scale-and-bias": then(cat_regressor(), lambda m: m.set_scale_and_bias(-1.5, 0.25)),
    "catboost-stumps": cat_regressor(depth=0),
    "catboost-depthwise": cat_regressor(grow_policy="Depthwise", nan_mode="Max"),
    "catboost-lossguide": cat_classifier("classes", grow_policy="Lossguide", max_leaves=7),
    "catboost-lossguide-stumps": cat_regressor(grow_policy="Lossguide", min_data_in_leaf=999),
    "catboost-binary": cat_classifier("binary"),
    "catboost-multiclass": cat_classifier("names"),
    "catboost-class-order": cat_classifier("classes", class_names=[2, 0, 1]),
    "catboost-two-class-softmax": cat_classifier("binary", loss_function="MultiClass"),
    "catboost-one-against-all": cat_classifier("classes", loss_function="MultiClassOneVsAll"),
    "tree-regressor": tree("DecisionTreeRegressor"),
    "tree-classifier": tree("DecisionTreeClassifier", "names", min_samples_leaf=2),
    "tree-root-only": tree("DecisionTreeRegressor", min_impurity_decrease=1e9),
    "tree-pruned": tree("DecisionTreeRegressor", ccp_alpha=0.02),
    "tree-categories": tree(
        "DecisionTreeRegressor", data="nan unseen categories", categorical_features=[3, 4]
    ),
    "extra-tree-regressor": tree("ExtraTreeRegressor", "values"),
    "extra-tree-classifier": tree("ExtraTreeClassifier", "binary"),
    "forest-regressor": ensemble("RandomForestRegressor"),
    "forest-integers": ensemble("RandomForestRegressor", data="integers"),
    "forest-targets": ensemble("RandomForestRegressor", "values", "nan frame"),
    "forest-tied-votes": ensemble("RandomForestClassifier", "binary"),
    "forest-multiclass": ensemble("RandomForestClassifier", "names"),
    "forest-weighted": ensemble(
        "RandomForestClassifier", "classes", class_weight="balanced", max_depth=4
    ),
    "forest-sparse": ensemble("RandomForestRegressor", data="sparse"),
    "forest-categories": ensemble(
        "RandomForestClassifier", "binary", "nan unseen categories", categorical_features=[3, 4]
    ),
    "extra-trees-regressor": ensemble("ExtraTreesRegressor"),
    "extra-trees-classifier": ensemble("ExtraTreesClassifier", "classes"),
    "extra-trees-hashed-categories": ensemble(
        "ExtraTreesRegressor", data="nan odd-codes", categorical_features=[3, 4]
    ),
    "boosting-regressor": boosting_regressor(),
    "boosting-frame": boosting_regressor(data="frame", loss="huber"),
    "boosting-sparse": boosting_regressor(data="sparse", loss="quantile"),
    "boosting-zero-init": boosting_regressor(init="zero"),
    "boosting-early-stopping": boosting_regressor(n_estimators=99, n_iter_no_change=1, tol=0.2),
    "boosting-binary": boosting_classifier("binary"),
    "boosting-zero-margin": boosting_classifier("binary", init="zero", learning_rate=0.0),
    "boosting-exponential": boosting_classifier("binary", loss="exponential"),
    "boosting-multiclass": boosting_classifier("names"),
    "histogram-regressor": hist_regressor(),
    "histogram-poisson": hist_regressor("positive", loss="poisson"),
    "histogram-binary": hist_classifier("binary"),
    "histogram-multiclass": hist_classifier("names"),
    "histogram-categories": hist_classifier("binary", data="nan unseen categories"),
    "histogram-text": hist_regressor(
        data="nan unseen categories text", categorical_features=["d", "e"]
    ),
    "histogram-category-codes": hist_regressor(data="nan odd-codes", categorical_features=[3, 4]),
    **{
        f"linear-{name}": linear(name)
        for name in (
            *("LinearRegression", "Ridge", "RidgeCV", "LassoCV", "ElasticNetCV", "Lars", "LarsCV"),
            *("LassoLarsCV", "LassoLarsIC", "ARDRegression", "BayesianRidge", "HuberRegressor"),
            *("OrthogonalMatchingPursuit", "OrthogonalMatchingPursuitCV", "TweedieRegressor"),
        )
    },
    **{
        f"linear-{name}": linear(name, alpha=0.05)
        for name in ("Lasso", "ElasticNet", "LassoLars", "QuantileRegressor")
    },
    **{
        f"linear-{name}": linear(name, "values", alpha=0.05)
        for name in ("MultiTaskLasso", "MultiTaskElasticNet")
    },
    "linear-MultiTaskLassoCV": linear("MultiTaskLassoCV", "values", cv=2),
    "linear-MultiTaskElasticNetCV": linear("MultiTaskElasticNetCV", "values", cv=2),
    "linear-TheilSenRegressor": linear("TheilSenRegressor", max_subpopulation=50),
    "linear-SGDRegressor": linear("SGDRegressor", eta0=1e-4),
    "linear-LinearSVR": sklearn("svm", "LinearSVR", data=""),
    "linear-PoissonRegressor": linear("PoissonRegressor", "positive"),
    "linear-GammaRegressor": linear("GammaRegressor", "positive"),
    "linear-tweedie-log": linear("TweedieRegressor", "positive", power=1.5),
    "linear-targets": linear("Ridge", "values", data="frame"),
    "linear-float32": linear("Ridge", data="float32"),
    "linear-sparse": linear("Ridge", data="sparse"),
    "linear-no-intercept": linear("LinearRegression", "values", fit_intercept=False),
    "linear-logistic": linear("LogisticRegression", "binary"),
    "linear-logistic-float32": linear("LogisticRegression", "binary", data="float32"),
    "linear-logistic-classes": linear("LogisticRegression", "names"),
    "linear-logistic-sparsified": then(
        linear("LogisticRegression", "classes"), lambda model: model.sparsify()
    ),
    "linear-LogisticRegressionCV": linear("LogisticRegressionCV", "classes", Cs=2, cv=2),
    "linear-RidgeClassifier": linear("RidgeClassifier", "binary"),
    "linear-RidgeClassifierCV": linear("RidgeClassifierCV", "names"),
    "linear-Perceptron": linear("Perceptron", "classes"),
    "linear-sgd-hinge": linear("SGDClassifier", "binary"),
    "linear-sgd-logistic": linear("SGDClassifier", "binary", loss="log_loss", alpha=1),
    "linear-sgd-classes": linear("SGDClassifier", "classes", loss="log_loss", alpha=1),
    "linear-LinearSVC": sklearn("svm", "LinearSVC", "classes", ""),
    "linear-discriminant": sklearn(
        "discriminant_analysis", "LinearDiscriminantAnalysis", "classes", ""
    ),
}

UNSUPPORTED = {
    "xgboost-linear": xgb_regressor(booster="gblinear", max_depth=None),
    "xgboost-subclass": then(xgb_regressor(), as_subclass),
    "xgboost-patched": then(xgb_regressor(), patch_predict),
    "lightgbm-linear-leaves": lgb_regressor(data="nan", linear_tree=True),
    "lightgbm-prediction-early-stop": lgb_classifier(
        "binary", pred_early_stop=True, pred_early_stop_freq=1, pred_early_stop_margin=0.3
    ),
    "lightgbm-patched-booster": then(lgb_regressor(), lambda model: patch_predict(model.booster_)),
    "catboost-threshold": then(
        cat_classifier("binary"), lambda model: model.set_probability_threshold(0.6)
    ),
    "forest-subclass": then(ensemble("RandomForestRegressor"), as_subclass),
    "forest-patched-tree": then(
        ensemble("RandomForestRegressor"), lambda model: patch_predict(model.estimators_[2])
    ),
    "boosting-fitted-init": boosting_regressor(init=estimator("linear_model", "Ridge")),
    "linear-subclass": then(linear("Ridge"), as_subclass),
    "linear-modified-huber": linear("SGDClassifier", "binary", loss="modified_huber"),
    "neighbours": sklearn("neighbors", "KNeighborsRegressor", data="", metric="cosine"),
}
