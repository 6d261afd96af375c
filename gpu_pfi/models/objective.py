"""What a model was trained for, as far as a metric needs to know."""

from typing import Literal, NamedTuple


class Objective(NamedTuple):
    """A field is None where the model does not say."""

    predicts: Literal["y", "probability", "logarithm", "relevance", "risk", "time"] | None = None
    """What its values are. Rows with a higher risk, or a lower time, meet their event sooner."""

    power: float | None = None
    """That of its Tweedie deviance: 1 for Poisson's, and 2 for the gamma deviance."""

    quantile: float | None = None

    cutoff: int | None = None
    """How many of a query's first rows count in the NDCG by which it was evaluated."""

    @property
    def only_orders(self) -> bool:
        """Whether its values are to be judged by their order, as a ranker's or survival model's."""
        return self.predicts in ("relevance", "risk", "time")
