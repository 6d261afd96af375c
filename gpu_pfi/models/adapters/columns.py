"""Whether X has the columns that a model was fitted on."""

import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from gpu_pfi.backend.arrays import is_instance
from gpu_pfi.data import Table
from gpu_pfi.models.adapters.functions import Predictor
from gpu_pfi.models.adapters.outputs import listing
from gpu_pfi.models.base import Model
from gpu_pfi.models.recognition import input_estimators, library_of


def fitted_columns(model: Any) -> tuple[list[Hashable] | None, int | None]:
    """The names and the count of a model's columns. Names that its library made up are None."""
    if is_instance(model, "xgboost", "Booster"):
        return model.feature_names, model.num_features()
    if is_instance(model, "lightgbm", "LGBMModel", "Booster"):
        stored = getattr(model, "booster_", model).feature_name()
        made_up = stored == [f"Column_{position}" for position in range(len(stored))]
        return None if made_up else stored, len(stored)
    if is_instance(model, "catboost", "CatBoost"):
        by_position = _catboost_names(model)
        made_up = all(name == str(position) for position, name in by_position.items())
        # Its `n_features_in_` is 0 after loading, and stays as it was after a second fit.
        return None if made_up else model.feature_names_, max(by_position) + 1
    names = getattr(model, "feature_names_in_", None)
    count = getattr(model, "n_features_in_", None)
    if names is None or list(names) == [f"Column_{position}" for position in range(len(names))]:
        return None, count or None
    return [str(name) if isinstance(name, str) else name for name in names], len(names)


def _catboost_names(model: Any) -> dict[int, str]:
    """The names by position, with gaps for dropped features. An unnamed column has its number."""
    positions = [*model.get_borders(), *model.get_cat_feature_indices()]
    positions += [*model.get_text_feature_indices(), *model.get_embedding_feature_indices()]
    return dict(zip(sorted(positions), model.feature_names_, strict=True))


def check_table(model: Model, table: Table, feature_names: Sequence[Hashable] | None) -> None:
    """Raise ValueError if the model would refuse or misread X."""
    if table.parts:
        _check_takes_parts(model)
    elif table.named:
        check_columns(model, table.names, True)
    elif len(table.row_shape) == 1:
        check_columns(model, table.names, False)
        if feature_names is not None:
            _check_order_of_names(model, feature_names)


def _fitted_inputs(model: Model) -> Iterator[tuple[Any, Sequence[Hashable] | None, int | None]]:
    """Each estimator that gets X itself, with the names and the count of its columns."""
    whole = model.original
    for estimator in input_estimators(whole.function if isinstance(whole, Predictor) else whole):
        own = (model.feature_names, model.n_features)
        yield estimator, *(own if estimator is whole else fitted_columns(estimator))


def _check_takes_parts(model: Model) -> None:
    for estimator, _, count in _fitted_inputs(model):
        known = library_of(type(estimator)) in ("sklearn", "xgboost", "lightgbm", "catboost")
        if known and count and not _reads_any_shape(estimator):
            raise ValueError(
                f"X is a dict or tuple of parts, but {type(estimator).__name__} was fitted on one "
                f"table of {count} columns. Pass one frame or array, such as pandas.DataFrame(X)."
            )


def _check_order_of_names(model: Model, names: Sequence[Hashable]) -> None:
    """`feature_names` may be any labels, but the model's own in another order show a mistake."""
    for estimator, fitted, _ in _fitted_inputs(model):
        own = [str(name) for name in fitted or ()]
        if sorted(own) == sorted(_spelling(estimator, name) for name in names):
            _check_names(estimator, own, names)


def check_columns(model: Model, names: Sequence[Hashable], named: bool) -> None:
    """Raise ValueError if the model would refuse or misread these columns."""
    for estimator, fitted, count in _fitted_inputs(model):
        if named and is_instance(estimator, "catboost", "CatBoost"):
            if _catboost_goes_by_name(estimator, names):
                continue
        elif named and fitted is not None and not _are_positions(names, fitted):
            _check_names(estimator, [str(name) for name in fitted], names)
            continue
        if count not in (None, len(names)) and not _reads_any_shape(estimator):
            raise ValueError(f"X has {len(names)} columns, but the model was fitted on {count}.")


def _are_positions(names: Sequence[Hashable], fitted: Sequence[Hashable]) -> bool:
    """A frame made from an array has positions, unless the model knows those numbers as names."""
    return list(names) == list(range(len(names))) and set(map(str, names)) != set(map(str, fitted))


def _catboost_goes_by_name(model: Any, names: Sequence[Hashable]) -> bool:
    """Whether CatBoost finds the columns that it uses by name. Raises if X lacks one of them."""
    fitted, given = _catboost_names(model), set(map(str, names))
    unused = {at for at, borders in model.get_borders().items() if not borders}
    used = {at: name for at, name in fitted.items() if at not in unused}
    if missing := [name for at, name in used.items() if name != str(at) and name not in given]:
        raise _wrong_columns([f"lacks {listing(missing)}"])
    if all(name != str(at) for at, name in used.items()):
        return True
    return given >= set(used.values()) and _catboost_numbers_are_names(model, fitted)


def _catboost_numbers_are_names(model: Any, fitted: dict[int, str]) -> bool:
    """Whether names such as "0" were given in training, rather than made up.

    CatBoost reports both alike, but refuses a row that lacks a name only if the name was given.
    """
    catboost = sys.modules["catboost"]
    names = [fitted.get(at, str(at)) for at in range(max(fitted) + 1)]
    row = catboost.Pool(
        [["0"] * len(names)],
        feature_names=[f"not {at}" if name == str(at) else name for at, name in enumerate(names)],
        cat_features=model.get_cat_feature_indices(),
        text_features=model.get_text_feature_indices(),
        thread_count=1,
    )
    try:
        model.predict(row, thread_count=1)
    except catboost.CatBoostError:
        return True
    return False


def _wrong_columns(faults: list[str]) -> ValueError:
    return ValueError(
        f"X does not have the columns that the model was fitted on: it {' and '.join(faults)}."
    )


def _reads_any_shape(estimator: Any) -> bool:
    """Such a step counts the second axis, which in three dimensions holds no features."""
    return is_instance(estimator, "sklearn.preprocessing", "FunctionTransformer")


def _check_names(estimator: Any, fitted: list[str], names: Sequence[Hashable]) -> None:
    given = [_spelling(estimator, name) for name in names]
    if given == fitted:
        return
    by_name = is_instance(estimator, "sklearn.compose", "ColumnTransformer")
    if by_name:
        fitted = _columns_used(estimator, fitted)
    if is_instance(estimator, "xgboost", "XGBRanker"):
        fitted = [name for name in fitted if name != "qid"]
        names = [name for name in names if name != "qid"]
        given = [name for name in given if name != "qid"]

    present, expected = set(given), set(fitted)
    missing = [name for name in fitted if name not in present]
    extra = [name for name, text in zip(names, given, strict=True) if text not in expected]
    faults = [f"lacks {listing(missing)}"] if missing else []
    if extra and not by_name:
        faults.append(f"has the extra {listing(extra)}")
    if faults:
        raise _wrong_columns(faults)
    if by_name or given == fitted:
        return
    if len(given) != len(fitted):
        raise ValueError(f"X has {len(given)} columns, but the model was fitted on {len(fitted)}.")
    at = next(position for position, name in enumerate(given) if name != fitted[position])
    raise ValueError(
        f"X has its columns in another order than the model was fitted on: column {at} is "
        f"{names[at]!r}, not {fitted[at]!r}. Put them in the order {listing(fitted)}."
    )


def _spelling(estimator: Any, name: Hashable) -> str:
    """A column's name as the estimator's library stores it."""
    if isinstance(name, tuple) and is_instance(estimator, "xgboost", "Booster", "XGBModel"):
        return " ".join(map(str, name))
    if is_instance(estimator, "lightgbm", "LGBMModel", "Booster"):
        return str(name).replace(" ", "_")
    return str(name)


def _columns_used(transformer: Any, fitted: list[str]) -> list[str]:
    used = {
        position
        for name, step, _ in transformer.transformers_
        if not (isinstance(step, str) and step == "drop")
        for position in transformer._transformer_to_input_indices[name]
    }
    return [fitted[position] for position in sorted(used)]
