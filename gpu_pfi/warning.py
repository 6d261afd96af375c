"""Warning at the user's own line, whichever entry point that called."""

import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from types import FrameType

from gpu_pfi.errors import FallbackWarning

# Besides this library, those whose wrappers and training loops stand between it and the user.
_NOT_THE_USERS = {"gpu_pfi", "sklearn", "joblib", "xgboost", "lightgbm", "lightning", "torch"}

_thread = threading.local()


def warn_of_fallback(message: str) -> None:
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
