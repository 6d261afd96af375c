"""`CalibratedClassifierCV`: each fold's scores through its calibrators, and the folds' mean."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, namespace, on_gpu
from gpu_pfi.engines.base import Predictions, WrapperRefusal
from gpu_pfi.engines.composed import parts as p
from gpu_pfi.models import Output, links
from gpu_pfi.models.recognition import exact_class

_CALIBRATORS = {
    "sigmoid": "_SigmoidCalibration",
    "isotonic": "IsotonicRegression",
    "temperature": "_TemperatureScaling",
}

GRID_CELLS = 1 << 14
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

    def combine(answers: list[Predictions], literal: bool = False) -> p.Combined:
        folds = [piece(answer, literal) for piece, answer in zip(pieces, answers, strict=True)]
        if model.method != "isotonic":
            return p.mean_probability(folds, outputs, literal)
        # Whole levels may be tied, and a score's rounding does not move it off its level.
        return p.Combined(p.mean_probability(folds, outputs, len(folds) > 1).predictions)

    return p.Composition(parts, combine, literal=partial(combine, literal=True))


class _Fold:
    def __init__(self, fold: Any, output: Output, by_logits: bool) -> None:
        self._output, self._method, self._n_classes = output, fold.method, len(fold.classes)
        self._by_logits = by_logits and output == "probability"
        # A fold's rows may have lacked a class.
        self._positions = np.searchsorted(fold.classes, fold.estimator.classes_).tolist()
        if len(self._positions) < min(self._n_classes, 3):
            raise WrapperRefusal("one of its folds was fitted on too few of the classes")
        self._curves: list[Callable[[Array, bool], Array]] = []
        if fold.method == "temperature":
            self._factor = float(fold.calibrators[0].beta_)
        elif fold.method == "isotonic":
            self._curves = [_Isotonic(each, output) for each in fold.calibrators]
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
        self._literal = knots, fitted.y_thresholds_.astype(np.float64)
        around = knots[:, None] + reach[:, None] * [-1.1, -1, 1, 1.1]
        heights = np.interp(around, *self._literal)
        heights[:, 1:3] = self._literal[1][:, None]
        self._knots, self._heights = around.ravel(), heights.ravel()
        self._low, self._high = self._knots[0], self._knots[-1]
        self._scale = GRID_CELLS / (self._high - self._low)
        # The line never turns, so it is flat wherever two heights are equal. A cell's neighbours
        # count too, in case rounding puts a score in the wrong one.
        edges = self._low + np.arange(-1, GRID_CELLS + 3) / self._scale
        heights = np.interp(edges, self._knots, self._heights)
        self._levels = np.where(heights[:-3] == heights[3:], heights[:-3], np.nan)

    def __call__(self, scores: Array, literal: bool) -> Array:
        if literal or on_gpu(scores):
            xp, line = namespace(scores), self._literal if literal else (self._knots, self._heights)
            return xp.interp(xp.ascontiguousarray(scores, np.float64), *map(xp.asarray, line))
        # A search mispredicts a branch at each step, and takes five times as long as a look-up.
        flat = np.ravel(scores)
        cells = np.clip(flat, self._low, self._high, dtype=np.float64)
        cells -= self._low
        cells *= self._scale
        made = self._levels.take(cells.astype(np.intp), mode="clip")
        rising = np.flatnonzero(np.isnan(made))
        made[rising] = np.interp(flat[rising], self._knots, self._heights)
        return made.reshape(scores.shape)
