"""`CalibratedClassifierCV`: each fold's scores through its calibrators, and the folds' mean."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, namespace, on_gpu, to_host
from gpu_pfi.backend.devices import device_of
from gpu_pfi.engines.base import Predictions, WrapperRefusal
from gpu_pfi.engines.composed import parts as p
from gpu_pfi.models import Output, links
from gpu_pfi.models.recognition import exact_class
from gpu_pfi_kernels.interpolation import Line, interpolate

_CALIBRATORS = {
    "sigmoid": "_SigmoidCalibration",
    "isotonic": "IsotonicRegression",
    "temperature": "_TemperatureScaling",
}

GRID_CELLS = 1 << 13
"""Their table stays in the cache, and few of them hold one of the hundred or so knots."""

KNOT_ROUNDING = {4: 1e-6, 8: 1e-13}
"""By the bytes of a float: the share of a score by which an engine's may differ from a model's."""


def calibrated(model: Any, outputs: p.Outputs) -> p.Composition:
    # Since 1.10, scikit-learn prefers probabilities, and takes their logits.
    by_logits = hasattr(sys.modules["sklearn.calibration"], "_ensure_logits")
    order: list[Output] = ["probability", "decision"] if by_logits else ["decision", "probability"]
    parts, pieces = [], []
    for number, fold in enumerate(model.calibrated_classifiers_):
        kinds = {exact_class(each) for each in fold.calibrators}
        if not exact_class(fold) or kinds != {_CALIBRATORS.get(fold.method, "")}:
            raise WrapperRefusal("its calibrators are not scikit-learn's own")
        output = p.first_output(fold.estimator, *order)
        name = f"calibrated_classifiers_[{number}].estimator"
        parts.append(p.part(name, fold.estimator, [output]))
        pieces.append(_Fold(fold, output, by_logits))

    splits_ties = None
    if not all(piece.is_flat for piece in pieces):
        splits_ties = (
            "SciPy's rounding orders the rows on each isotonic level, which a ranking sees"
        )

    def combine(answers: list[Predictions], literal: bool = False) -> p.Combined:
        folds = [piece(answer, literal) for piece, answer in zip(pieces, answers, strict=True)]
        if model.method != "isotonic" or splits_ties:
            return p.mean_probability(folds, outputs, literal)
        # Whole levels may be tied, and a score's rounding does not move it off its level.
        return p.Combined(p.mean_probability(folds, outputs, len(folds) > 1).predictions)

    literal = partial(combine, literal=True)
    return p.Composition(parts, combine, literal=literal, splits_ties=splits_ties)


class _Fold:
    def __init__(self, fold: Any, output: Output, by_logits: bool) -> None:
        self._output, self._method, self._n_classes = output, fold.method, len(fold.classes)
        self._by_logits = by_logits and output == "probability"
        # A fold's rows may have lacked a class.
        self._positions = np.searchsorted(fold.classes, fold.estimator.classes_).tolist()
        if len(self._positions) < min(self._n_classes, 3):
            raise WrapperRefusal("one of its folds was fitted on too few of the classes")
        self._curves: list[Callable[[Array, bool], Array]] = []
        self.is_flat = True
        if fold.method == "temperature":
            self._factor = float(fold.calibrators[0].beta_)
        elif fold.method == "isotonic":
            lines = [_Isotonic(each, output) for each in fold.calibrators]
            self._curves, self.is_flat = [*lines], all(line.is_flat() for line in lines)
        else:
            self._curves = [partial(_sigmoid, each.a_, each.b_) for each in fold.calibrators]

    def __call__(self, answer: Predictions, literal: bool) -> Array:
        scores = answer[self._output]
        xp = namespace(scores)
        if self._n_classes == 2:
            scores = scores[:, -1:]
        if self._by_logits and self._method != "isotonic":
            least = float(np.finfo(scores.dtype).eps)
            scores = xp.clip(scores, least, 1 - least)
        if self._method == "temperature":
            return self._cooled(scores)
        if self._by_logits and self._method == "sigmoid":
            scores = xp.log(scores / (1 - scores))
        if self._n_classes == 2:
            return self._curves[0](scores, literal)
        made = xp.zeros((len(scores), self._n_classes, scores.shape[2]))
        for column, (position, curve) in enumerate(zip(self._positions, self._curves, strict=True)):
            made[:, position] = curve(scores[:, column], literal)
        made += made.sum(axis=1, keepdims=True) == 0
        made /= made.sum(axis=1, keepdims=True)
        return made

    def _cooled(self, scores: Array) -> Array:
        xp, binary = namespace(scores), scores.shape[1] == 1
        if self._output == "probability":
            floor = 0.0 if self._by_logits else 1e-12
            logits = xp.log(p.both_classes(scores) + floor)
            scores = logits[:, 1:] - logits[:, :1] if binary else logits
        elif binary:  # The two classes' logits are the decision and its negative.
            scores = 2 * scores
        return (links.sigmoid if binary else links.softmax)(self._factor * scores)


def _sigmoid(slope: float, intercept: float, scores: Array, literal: bool) -> Array:
    margins = scores.astype(np.float64)
    margins *= -slope
    margins -= intercept
    return links.sigmoid(margins)


class _Isotonic:
    """A line through knots, which is flat for most of its length.

    Rows with the leaves of a calibration row lie on a knot. A score within rounding of one counts
    as on it, or the steep rise beside it would part those rows from the others on their level.
    """

    def __init__(self, fitted: Any, output: Output) -> None:
        knots = fitted.X_thresholds_.astype(np.float64)
        gaps = np.diff(knots, prepend=-np.inf, append=np.inf)
        sizes = np.maximum(abs(knots), 1.0 if output == "decision" else 1e-30)
        reach = KNOT_ROUNDING[fitted.X_thresholds_.itemsize] * sizes
        reach = np.minimum(reach, np.minimum(gaps[:-1], gaps[1:]) / 3)
        self._fitted, levels = fitted, fitted.y_thresholds_.astype(np.float64)
        around = knots[:, None] + reach[:, None] * [-1.1, -1, 1, 1.1]
        heights = np.interp(around, knots, levels)
        heights[:, 1:3] = levels[:, None]
        self._line = _line_through(around.ravel(), heights.ravel())

    def is_flat(self) -> bool:
        """Whether the library's own line is level between knots of one height. In float32, the
        formula of SciPy 1.18 is not."""
        knots, levels = self._fitted.X_thresholds_, self._fitted.y_thresholds_
        firsts = np.flatnonzero(levels[:-1] == levels[1:])
        if not len(firsts):
            return True
        between = np.linspace(knots[firsts], knots[firsts + 1], 32)
        made = self._fitted.predict(between.ravel()).reshape(between.shape)
        return bool((made == made[0]).all())

    def __call__(self, scores: Array, literal: bool) -> Array:
        device = device_of(scores.device.id if on_gpu(scores) else None)
        if literal:
            made = self._fitted.predict(to_host(scores).ravel())
            return device.put(made.reshape(scores.shape), np.float64)
        made = device.xp.empty(scores.shape)
        line = Line._make([*map(device.put, self._line[:2]), *self._line[2:]])
        device.run_threads(interpolate, made.size, line, device.put(scores).ravel(), made.ravel())
        return made


def _line_through(knots: HostArray, heights: HostArray) -> Line:
    rises, runs = np.diff(heights, append=heights[-1]), np.diff(knots, append=knots[-1])
    slopes = np.divide(rises, runs, out=np.zeros(len(knots)), where=runs > 0)
    low, high = float(knots[0]), float(knots[-1])
    scale = GRID_CELLS / (high - low)
    # The kernel's own formula, so that a knot and a score that equals it share a cell.
    counts = np.bincount(((knots - low) * scale).astype(np.intp), minlength=GRID_CELLS + 1)
    last = np.cumsum(counts) - 1
    grid = np.column_stack([np.maximum(last - counts, 0), last]).astype(np.int32)
    return Line(np.column_stack([knots, heights, slopes]), grid, low, high, scale)
