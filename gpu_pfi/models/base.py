"""What engines and metrics know of a user's model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Literal, TypeAlias

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.models.forms import Form
from gpu_pfi.models.objective import Objective
from gpu_pfi.models.torch_modules import TorchModules

Output: TypeAlias = Literal["value", "probability", "decision", "logit", "label", "raw"]
"""What a model can be asked for. For n rows, each is a NumPy or CuPy array of shape (n, k).

- value: float32 or float64, a column for each target.
- probability: float32 or float64, a column for each class; or, with two classes, a lone column
  for the second.
- decision: float32 or float64, as `decision_function` gives it, or a network's logits.
- logit: a decision whose sigmoid or softmax is the probability. With two classes it is a lone
  column for the second.
- label: int32 positions in `Model.classes`, a column for each target.
- raw: float32 or float64, a function's logits or probabilities just as it returns them.

Values and raw scores of more dimensions are flattened, and `Model.output_shape` has their shape.
"""


class Model(ABC):
    """A fitted model of any kind behind one interface. It never changes the model it wraps."""

    original: Any
    """The user's object."""

    task: Literal["regression", "classification"] | None
    """None where the model does not say, as with a bare function: see `infer_task`."""

    classes: HostArray | None
    """In the model's own order. None for regression, or until `infer_task` has been called."""

    outputs: frozenset[Output]
    """What `predict` can be asked for. Empty until `infer_task` where the task is None."""

    output_shape: tuple[int, ...] | None = None
    """The shape of what a function last returned for one row. None if it has not been called."""

    raw_scores: Literal["logit", "probability"] | None = None
    """What its raw output holds, if it has one."""

    multilabel = False
    """It was fitted on several targets of the same two classes. Its probability and its decision
    then have a column for each target, which is that of the second class."""

    decides_by_logit = False
    """Whether its decision is a logit, though `outputs` has only the former."""

    off_scale: str | None = None
    """A clause that says why its values are not on the scale of y, so that "auto" must refuse."""

    feature_names: Sequence[Hashable] | None = None
    n_features: int | None = None
    """What the model was fitted on, where it says."""

    gpu: Literal["never", "as given", "able"] = "as given"
    """Whether the model takes data on the GPU. "as given": unknown, so it gets the user's kind."""

    gpu_index: int | None = None
    """The GPU that the model itself lives on, if it lives on one."""

    ready_on: int | None = None
    """A GPU on which it predicts with no setting up, though it could move elsewhere."""

    thread_safe: bool = False
    """Known to give right answers when `predict` is called from several threads at once."""

    rowwise: bool = False
    """Known to predict each row independently of the others and to leave its input alone."""

    @property
    def objective(self) -> Objective:
        """What it was trained for. Reading that may take time, so few metrics ask."""
        return Objective()

    @property
    def given(self) -> Any:
        """What the user passed as the model, which may be a `Predictor` around `original`."""
        return self.original

    def for_data(self, rows: Callable[[], Any]) -> "Model":
        """Return the model prepared for the data set, all of which `rows()` gives.

        What it decides here, such as a network's input dtype, holds for every later batch.
        """
        return self

    def is_network_of(self, X: Any) -> bool:
        """Whether it is a torch module that gets these rows as a tensor, and so sees no index."""
        return False

    def activation_bytes(self, X: Any) -> int:
        """About the largest array that it makes for each of these rows; 0 if that is not known."""
        return 0

    def complete_form(self, form: Form) -> Form:
        """Add to the flat form any setting that the adapter was given and `original` lacks."""
        return form

    @abstractmethod
    def predict(self, X: Any, outputs: Collection[Output]) -> dict[Output, Array]:
        """Predict a container of rows, with as few calls of the model as these outputs need."""

    def infer_task(self, needs: Collection[Output] | None, labels: Any, sample: Any) -> "Model":
        """A model whose task, classes and outputs are known; this one, if they are already.

        `needs` has the first choice of each metric, or is None for `metric="auto"`. With "raw"
        among them, `output_shape` is needed too. `labels()` gives the sorted distinct values of y,
        and `sample()` a few rows of X in the user's container. Raises ValueError where the model's
        output could mean two things.
        """
        return self

    def predicting(self) -> AbstractContextManager[object]:
        """The context for all of a run's predictions. It puts torch modules in eval mode."""
        return nullcontext() if self.rowwise else self._torch_modules.evaluating()

    @cached_property
    def _torch_modules(self) -> TorchModules:
        return TorchModules(self.original)
