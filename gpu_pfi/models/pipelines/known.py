"""Which fitted steps are known to work row by row, and column by column.

To add a class, put its name in `_COLUMNWISE`, once its source shows that each output is made from
one value of the same row, whatever the other rows and the index. Which output is made from which
column is then found by running it (`ownership.py`).
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.recognition import exact_name, is_elementwise, named_steps, step_path

MIXES = "mixes columns"
_UNKNOWN = "is not known to work column by column"


def _of(library: str, names: str) -> frozenset[str]:
    return frozenset(f"{library}.{name}" for name in names.split())


_ONE_TO_ONE = _of(
    "sklearn",
    """Binarizer FunctionTransformer MaxAbsScaler MinMaxScaler OrdinalEncoder PowerTransformer
    QuantileTransformer RobustScaler StandardScaler""",
)
SELECTORS = _of(
    "sklearn",
    """GenericUnivariateSelect RFE RFECV SelectFdr SelectFpr SelectFromModel SelectFwe SelectKBest
    SelectPercentile SequentialFeatureSelector VarianceThreshold""",
)
_VECTORIZERS = _of("sklearn", "CountVectorizer HashingVectorizer TfidfVectorizer")

_COLUMNWISE = frozenset().union(
    _ONE_TO_ONE,
    SELECTORS,
    _VECTORIZERS,
    _of(
        "sklearn",
        """ColumnTransformer FeatureUnion KBinsDiscretizer MissingIndicator OneHotEncoder
        SimpleImputer SplineTransformer TargetEncoder""",
    ),
    _of(
        "category_encoders",
        """BackwardDifferenceEncoder BaseNEncoder BinaryEncoder CatBoostEncoder CountEncoder
        CountTargetEncoder GLMMEncoder GrayEncoder HelmertEncoder JamesSteinEncoder
        LeaveOneOutEncoder MEstimateEncoder OneHotEncoder OrdinalEncoder PolynomialEncoder
        QuantileEncoder RankHotEncoder SumEncoder SummaryEncoder TargetEncoder WOEEncoder""",
    ),
    # Left out are those that draw values, drop rows, or guess a format of dates from the first row.
    _of(
        "feature_engine",
        """CountFrequencyEncoder DecisionTreeEncoder MeanEncoder OneHotEncoder OrdinalEncoder
        RareLabelEncoder StringSimilarityEncoder WoEEncoder
        AddMissingIndicator ArbitraryNumberImputer CategoricalImputer EndTailImputer
        MeanMedianImputer
        ArbitraryDiscretiser DecisionTreeDiscretiser EqualFrequencyDiscretiser
        EqualWidthDiscretiser GeometricWidthDiscretiser ArbitraryOutlierCapper Winsorizer
        ArcSinhTransformer ArcsinTransformer BoxCoxTransformer CyclicalFeatures LogCpTransformer
        LogTransformer MeanNormalizationScaler PowerTransformer ReciprocalTransformer
        YeoJohnsonTransformer MatchCategories MatchVariables SklearnTransformerWrapper
        DropConstantFeatures DropCorrelatedFeatures DropDuplicateFeatures DropFeatures
        DropHighPSIFeatures MRMR ProbeFeatureSelection RecursiveFeatureAddition
        RecursiveFeatureElimination SelectByInformationValue SelectByShuffling
        SelectBySingleFeaturePerformance SelectByTargetMeanPerformance SmartCorrelatedSelection""",
    ),
    # GapEncoder is left out: it iterates until all rows together have converged.
    _of(
        "skrub",
        """ApplyToCols CatEncoder CleanCategories CleanNullStrings Cleaner DatetimeEncoder Drop
        DropCols DropSimilar DropUninformative DurationToFloat MinHashEncoder PassThrough SelectCols
        SimilarityEncoder SquashingScaler StringEncoder TableVectorizer ToCategorical ToDatetime
        ToFloat ToStr""",
    ),
)

_ROWWISE = _of("category_encoders", "HashingEncoder") | _of(
    "sklearn",
    """FastICA GaussianRandomProjection IncrementalPCA LinearDiscriminantAnalysis Normalizer PCA
    PolynomialFeatures RBFSampler SparseRandomProjection TfidfTransformer TruncatedSVD""",
)
"""These mix their inputs, but row by row and without randomness. NMF is not one: it iterates until
all rows together have converged."""


class Step(NamedTuple):
    path: str
    """Its name, as `get_params` writes it."""

    fitted: Any

    def says(self, fault: str) -> str:
        return f"step {self.path!r} ({type(self.fitted).__name__}) {fault}"


def class_of(step: object) -> str | None:
    """`package.Class`; None if a method has been replaced."""
    try:
        return exact_name(step)
    except Unsupported:
        return None


def steps_of(estimator: Any, path: str = "") -> list[Step]:
    """As `named_steps`. It opens imbalanced-learn's pipelines too, whose samplers only fit."""
    steps = []
    for name, step in named_steps(estimator, path):
        if class_of(step) != "imblearn.Pipeline":
            steps.append(Step(name, step))
            continue
        for label, part in step.steps:
            if not hasattr(part, "fit_resample"):
                steps += steps_of(part, step_path(name, label))
    return steps


def columnwise_start(steps: Sequence[Step], lone: bool = False) -> tuple[int, str | None]:
    """How many steps from the first keep the columns apart, and why the next does not.

    `lone` says that all of their input is made from one column, so that mixing it does no harm.
    """
    for count, step in enumerate(steps):
        lone = lone or _takes_one_column(step.fitted)
        if fault := own_fault(step.fitted, lone):
            return count, step.says(fault)
        for part, own_column in _parts(step):
            if reason := columnwise_start(part, lone or own_column)[1]:
                return count, reason
    return len(steps), None


def own_fault(step: Any, lone: bool = False) -> str | None:
    """Why a step does not keep the columns apart, whatever its parts do, as a clause."""
    name = class_of(step) or ""
    if name not in _COLUMNWISE and name not in _ROWWISE:
        return _UNKNOWN
    if name == "sklearn.FunctionTransformer" and (
        step.kw_args or not (step.func is None or is_elementwise(step.func))
    ):
        return "has a function that is not known to work value by value"
    # A sparse matrix times an array is a matrix product.
    if any(map(np.ndim, (getattr(step, "transformer_weights", None) or {}).values())):
        return "has a weight that is not a number"
    if name.startswith("category_encoders."):
        if any(callable(getattr(step, f"handle_{case}", None)) for case in ("unknown", "missing")):
            return "has a function of its own for unknown or missing values"
        # It truncates these, unless a row that comes with them is unknown.
        if name.endswith(".OrdinalEncoder") and any(map(_has_fractions, step.mapping or ())):
            return "maps categories to fractions"
    mixes = name in _ROWWISE or getattr(step, "composite_cols", None)
    return MIXES if mixes and not lone else None


def _has_fractions(mapping: dict[str, Any]) -> bool:
    return any(code % 1 for _, code in mapping["mapping"].items())


def _takes_one_column(step: Any) -> bool:
    return class_of(step) in _VECTORIZERS or getattr(step, "n_features_in_", None) == 1


def branches(step: Step) -> Iterator[tuple[str, list[Step], Any]]:
    """The name, the steps and the selection of each branch of a ColumnTransformer that has any
    output."""
    for label, part, selection in getattr(step.fitted, "transformers_", ()):
        outputs = step.fitted.output_indices_[label]
        if outputs.stop > outputs.start:
            yield label, steps_of(part, step_path(step.path, label)), selection


def _parts(step: Step) -> Iterator[tuple[list[Step], bool]]:
    """The steps that a known step runs, and whether it gives them one column."""
    path, fitted = step
    name = class_of(fitted) or ""
    if name == "sklearn.ColumnTransformer":
        yield from ((steps, False) for _, steps, _ in branches(step))
    elif name == "sklearn.FeatureUnion":
        for label, part in fitted.transformer_list:
            if part != "drop":
                yield steps_of(part, step_path(path, label)), False
    elif name in ("skrub.TableVectorizer", "skrub.Cleaner"):
        for column, parts in fitted.all_processing_steps_.items():
            # The mapping at the end holds the conversions to float32.
            for part in (part for part in parts if not hasattr(part, "keys")):
                yield steps_of(part, step_path(path, str(column))), True
    elif name == "skrub.ApplyToCols" and hasattr(fitted, "transformers_"):
        for column, part in fitted.transformers_.items():
            yield steps_of(part, step_path(path, str(column))), True
    elif name in ("skrub.ApplyToCols", "feature_engine.SklearnTransformerWrapper"):
        yield steps_of(fitted.transformer_, step_path(path, "transformer")), False


class Layout(NamedTuple):
    """What is known of the columns that some column-wise steps make, without running them."""

    peers: HostArray | None
    """A number for each, shared only by those that are made from the same column."""

    is_source: bool
    """Whether that number is the position of that column."""


def layout_of(steps: Sequence[Step], n_columns: int) -> Layout:
    """Running steps costs most on wide sparse rows and on text, which this spares."""
    peers: HostArray | None = np.arange(n_columns)
    is_source = True
    for step in steps:
        name, fitted = class_of(step.fitted), step.fitted
        if name in _ONE_TO_ONE:
            continue
        if name in SELECTORS and peers is not None and len(peers) == fitted.n_features_in_:
            peers = peers[fitted.get_support()]
            continue
        peers, is_source = None, False
        if name == "sklearn.ColumnTransformer" and hasattr(fitted, "output_indices_"):
            peers = np.arange(max(outputs.stop for outputs in fitted.output_indices_.values()))
            for label, parts, _ in branches(step):
                if parts and _takes_one_column(parts[0].fitted):
                    peers[fitted.output_indices_[label]] = fitted.output_indices_[label].start
    return Layout(peers, is_source)
