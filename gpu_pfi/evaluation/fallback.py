"""Going on with the stacked engine where no faster one serves."""

from collections.abc import Callable
from typing import TypeVar

from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.warning import warn_of_fallback

Found = TypeVar("Found")


def on_fastest(asked: str, attempt: Callable[[bool], Found]) -> tuple[Found, str | None]:
    """What `attempt(fast)` finds, and why no fast engine served.

    Rows that are encoded block by block can be refused at any point, so `attempt` is a whole run.
    """
    reason = None
    if asked != "stacked":
        try:
            return attempt(True), None
        except Unsupported as refusal:
            reason = str(refusal)
            allow_stacked(asked, reason)
            if isinstance(refusal, EngineFailure):
                warn_of_fallback(f"The stacked engine is used instead of a faster one: {reason}.")
    return attempt(False), reason


def allow_stacked(asked: str, reason: str) -> None:
    if asked not in ("auto", "stacked"):
        raise ValueError(
            f'engine={asked!r} cannot serve this call: {reason}. Pass engine="auto".'
        ) from None
