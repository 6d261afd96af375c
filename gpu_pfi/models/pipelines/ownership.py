"""Which raw column each output column of a fitted transformer is made from."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.recognition import exact_class, is_elementwise, named_steps, step_path

CONSTANT = -1
"""The source of a column that no raw column affects."""


class _Untraceable(Exception):
    """What is wrong with one step, as a clause that `trace` puts after the step's name."""


class Columns(NamedTuple):
    """What flows from one step to the next."""

    sources: HostArray
    """For each column, the position of the raw column that it is made from."""

    names: Sequence[Hashable] | None = None
    """The names, while the columns are still those of a named frame."""

    maker: Any = None
    """Otherwise the step that made them, if any. It is slow to ask for names, and seldom needed."""


def trace(transformer: Any, columns: Columns, path: str) -> Columns:
    """The columns that come out of the transformer named `path`.

    Raises `Unsupported`, naming the innermost step at fault, unless each has at most one source.
    """
    for name, step in named_steps(transformer, path):
        try:
            columns = _trace_step(step, columns, name)
        except _Untraceable as fault:
            raise refusal(step, name, str(fault)) from None
        except AttributeError as error:
            if (error.name or "").startswith("_") and hasattr(step, "n_features_in_"):
                raise  # A fitted step lacks the attribute, so the library has changed.
            raise refusal(step, name, "is not fitted, or cannot name its columns") from error
    return columns


def refusal(step: Any, path: str, fault: str) -> Unsupported:
    return Unsupported(f"step {path!r} ({type(step).__name__}) {fault}")


def _trace_step(step: Any, columns: Columns, path: str) -> Columns:
    name = exact_class(step)
    if name == "ColumnTransformer":
        return Columns(_column_transformer(step, columns, path), maker=step)
    if name == "FeatureUnion":
        _check_weights(step)
        parts = [
            trace(part, columns, step_path(path, label))
            for label, part in step.transformer_list
            if part != "drop"
        ]
        return Columns(_joined([part.sources for part in parts]), maker=step)
    if name == "FunctionTransformer":
        _check_layout(step, columns)
        _check_elementwise(step)
        keeps_names = not step.validate and step.feature_names_out is None
        return columns if keeps_names else Columns(columns.sources, maker=step)
    if name in _COLUMNWISE:
        _check_layout(step, columns)
        inputs = np.arange(step.n_features_in_)
        return Columns(columns.sources[_COLUMNWISE[name](step, inputs)], maker=step)
    if name in _ROWWISE_WIDTHS:
        _check_layout(step, columns)
        sources = np.full(_ROWWISE_WIDTHS[name](step), _only_source(columns.sources))
        if name == "PolynomialFeatures" and step.include_bias:
            sources[0] = CONSTANT
        return Columns(sources, maker=step)
    raise _Untraceable("is not known to work column by column")


def _column_transformer(step: Any, columns: Columns, path: str) -> HostArray:
    _check_weights(step)
    fitted_names = getattr(step, "feature_names_in_", None)
    by_name = fitted_names is not None and columns.names is not None
    position_of = {name: position for position, name in enumerate(columns.names or ())}
    if not by_name:
        _check_layout(step, columns)
    elif len(position_of) != len(columns.sources):
        raise _Untraceable("gets columns whose names repeat")
    # Steps fitted apart can disagree on order, which only this step accepts, going by names.
    if fitted_names is not None and columns.maker is not None:
        _check_names(columns.maker.get_feature_names_out(), fitted_names)

    parts = []
    for label, part, _ in step.transformers_:
        # Every kind of selector, callables included, was resolved to these when fitting.
        positions = step._transformer_to_input_indices[label]
        if part == "drop" or not len(positions):
            continue
        names = None if fitted_names is None else list(fitted_names[positions])
        if by_name and names is not None:
            if any(name not in position_of for name in names):
                raise _Untraceable("selects columns that are missing")
            positions = [position_of[name] for name in names]
        selected = Columns(columns.sources[positions], names)
        parts.append(trace(part, selected, step_path(path, label)).sources)
    return _joined(parts)


def _joined(parts: list[HostArray]) -> HostArray:
    return np.concatenate([np.empty(0, np.intp), *parts])


def _only_source(sources: HostArray) -> int:
    source = int(sources.max(initial=CONSTANT))
    if ((sources != source) & (sources != CONSTANT)).any():
        raise _Untraceable("mixes columns")
    return source


def _check_layout(step: Any, columns: Columns) -> None:
    if getattr(step, "n_features_in_", len(columns.sources)) != len(columns.sources):
        raise _Untraceable("was fitted on another number of columns")
    if columns.names is not None and hasattr(step, "feature_names_in_"):
        _check_names(columns.names, step.feature_names_in_)


def _check_names(given: Sequence[Hashable], fitted: HostArray) -> None:
    if list(given) != list(fitted):
        raise _Untraceable("was fitted on other columns")


def _check_weights(step: Any) -> None:
    # A sparse matrix times an array is a matrix product.
    if any(np.ndim(weight) for weight in (step.transformer_weights or {}).values()):
        raise _Untraceable("has a weight that is not a number")


def _check_elementwise(step: Any) -> None:
    if step.kw_args or not (step.func is None or is_elementwise(step.func)):
        raise _Untraceable("has a function that is not known to work value by value")


def _imputed(step: Any, inputs: HostArray) -> HostArray:
    observed = step.statistics_ == step.statistics_  # NaN marks a column that was empty.
    kept = inputs if step.keep_empty_features else inputs[observed]
    return _joined([kept, step.indicator_.features_]) if step.add_indicator else kept


def _binned(step: Any, inputs: HostArray) -> HostArray:
    return inputs if step.encode == "ordinal" else inputs.repeat(step.n_bins_)


_ONE_TO_ONE = (
    "Binarizer",
    "MaxAbsScaler",
    "MinMaxScaler",
    "OrdinalEncoder",
    "PowerTransformer",
    "QuantileTransformer",
    "RobustScaler",
    "StandardScaler",
)
_SELECTORS = (
    "GenericUnivariateSelect",
    "RFE",
    "RFECV",
    "SelectFdr",
    "SelectFpr",
    "SelectFromModel",
    "SelectFwe",
    "SelectKBest",
    "SelectPercentile",
    "SequentialFeatureSelector",
    "VarianceThreshold",
)

_COLUMNWISE: dict[str, Callable[[Any, HostArray], HostArray]] = {
    **dict.fromkeys(_ONE_TO_ONE, lambda step, inputs: inputs),
    **dict.fromkeys(_SELECTORS, lambda step, inputs: inputs[step.get_support()]),
    "KBinsDiscretizer": _binned,
    "MissingIndicator": lambda step, inputs: inputs[step.features_],
    "OneHotEncoder": lambda step, inputs: inputs.repeat(step._n_features_outs),
    "SimpleImputer": _imputed,
    "SplineTransformer": lambda step, inputs: inputs.repeat(step.n_features_out_ // len(inputs)),
    "TargetEncoder": lambda step, inputs: inputs.repeat(len(step.encodings_) // len(inputs)),
}
"""For each output column of a step, the input column that it is made from."""

_ROWWISE_WIDTHS: dict[str, Callable[[Any], int]] = {
    "CountVectorizer": lambda step: len(step.vocabulary_),
    "GaussianRandomProjection": lambda step: step.n_components_,
    "HashingVectorizer": lambda step: step.n_features,
    "Normalizer": lambda step: step.n_features_in_,
    "PCA": lambda step: len(step.components_),
    "PolynomialFeatures": lambda step: step.n_output_features_,
    "RBFSampler": lambda step: len(step.random_offset_),
    "SparseRandomProjection": lambda step: step.n_components_,
    "TfidfTransformer": lambda step: step.n_features_in_,
    "TfidfVectorizer": lambda step: len(step.vocabulary_),
    "TruncatedSVD": lambda step: len(step.components_),
}
"""Steps that mix their inputs, but row by row and without randomness. NMF is not one: it iterates
until all rows together have converged."""
