"""The unfitted models of the CPU jobs. A library is imported only by a job that uses it."""

from typing import Any

from sklearn import ensemble
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def xgboost(trees: int, depth: int, *, classify: bool = False, device: str = "cpu") -> Any:
    from xgboost import XGBClassifier, XGBRegressor

    kind = XGBClassifier if classify else XGBRegressor
    return kind(n_estimators=trees, max_depth=depth, learning_rate=0.1, device=device)


def lightgbm(trees: int, *, classify: bool = False, leaves: int = 31) -> Any:
    from lightgbm import LGBMClassifier, LGBMRegressor

    kind = LGBMClassifier if classify else LGBMRegressor
    return kind(n_estimators=trees, num_leaves=leaves, random_state=0, verbose=-1)


def catboost(trees: int, *, classify: bool = False, **options: Any) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostClassifier if classify else CatBoostRegressor
    return kind(iterations=trees, depth=6, verbose=False, allow_writing_files=False, **options)


class CatBoostOnCategories:
    """CatBoost must be told which columns are categories, and only the data knows."""

    def __init__(self, trees: int, *, classify: bool = False) -> None:
        self._model = catboost(trees, classify=classify)

    def fit(self, X: Any, y: Any) -> Any:
        return self._model.fit(X, y, cat_features=list(X.select_dtypes("category")))


def random_forest(trees: int, *, classify: bool = False) -> Any:
    kind = ensemble.RandomForestClassifier if classify else ensemble.RandomForestRegressor
    return kind(trees, random_state=0)


def extra_trees(trees: int) -> Any:
    return ensemble.ExtraTreesRegressor(trees, random_state=0)


def gradient_boosting(trees: int) -> Any:
    return ensemble.GradientBoostingRegressor(
        n_estimators=trees, max_depth=5, max_features="sqrt", random_state=0
    )


def histogram_boosting(trees: int) -> Any:
    return ensemble.HistGradientBoostingRegressor(
        max_iter=trees, early_stopping=False, random_state=0
    )


def network(*widths: int) -> Any:
    return MLPRegressor(hidden_layer_sizes=widths, max_iter=30, random_state=0)


def after_scaling(model: Any) -> Any:
    return make_pipeline(StandardScaler(), model)


def after_one_hot(model: Any) -> Any:
    """The model behind one-hot categories and imputed, scaled numbers."""
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    steps = [
        ("categories", one_hot, make_column_selector(dtype_include="category")),
        ("numbers", numbers, make_column_selector(dtype_include="number")),
    ]
    return make_pipeline(ColumnTransformer(steps), model)
