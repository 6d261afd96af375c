"""What the stages raise and warn, beyond Python's own errors."""

import difflib
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Self

# Besides this library, those whose wrappers and training loops stand between it and the user.
_NOT_THE_USERS = {"gpu_pfi", "sklearn", "joblib", "xgboost", "lightgbm", "lightning", "torch"}

_thread = threading.local()


class Unsupported(Exception):
    """A fast engine cannot serve this model or data. The message is the reason, as a clause."""

    def without_traceback(self) -> Self:
        """A copy to keep, since a traceback would keep its callers' arrays alive."""
        return type(self)(str(self))


class EngineFailure(Unsupported):
    """A reader or a fast engine failed on a model that it should serve, so the user is warned."""


class FallbackWarning(UserWarning):
    """The answer is right, but it came by a slower way than the model or machine promised.

    A model could not be read, a fast engine failed its check against the model, or a GPU is present
    but cannot be used. The message gives the cause. To make that an error:

    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=FallbackWarning):
    ...     pass  # your call
    """


class NotFinite(ValueError):
    """A prediction or a score is NaN or infinite."""


class NoClass(NotFinite):
    """A model's scores for a row are NaN, which a label would hide."""

    row = 0


@contextmanager
def reading_model() -> Iterator[None]:
    """Around our own reading of a model or its input, which a library's new release may break."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Unsupported) or is_out_of_memory(error):
            raise
        raise EngineFailure(f"reading the model failed ({describe(error)})") from error


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def is_out_of_memory(error: Exception) -> bool:
    # torch and XGBoost raise their own kinds of error, which only the message tells apart.
    said = "out.of.memory|bad_alloc|alloc_failed|can't allocate memory|memory allocation error"
    return isinstance(error, MemoryError) or bool(re.search(said, str(error), re.IGNORECASE))


def nearest_names(name: object, known: Iterable[object]) -> str:
    """The sentence that ends an error about an unknown name."""
    by_text = {str(candidate).lower(): candidate for candidate in known}
    close = difflib.get_close_matches(str(name).lower(), by_text, n=3, cutoff=0.5)
    if close:
        return f"Did you mean {' or '.join(repr(by_text[text]) for text in close)}?"
    first = ", ".join(map(repr, list(by_text.values())[:15]))
    return f"Choose from {first}{', ...' if len(by_text) > 15 else ''}."


def warn_of_fallback(message: str) -> None:
    """Warn at the user's own line, whichever entry point that called."""
    frame = getattr(_thread, "caller", None) or _users_frame()
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<string>")
    shown = frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, FallbackWarning, *place, shown)


def for_this_caller() -> Callable[[], None]:
    """The initializer of a thread that the caller waits for, and whose warnings are its own."""
    return partial(setattr, _thread, "caller", _users_frame())


def _users_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    return frame
