"""What the stages raise and warn, beyond Python's own errors."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Unsupported(Exception):
    """A fast engine cannot serve this model or data. The message is the reason, as a clause."""


class EngineFailure(Unsupported):
    """A reader or a fast engine failed on a model that it should serve, so the user is warned."""


class FallbackWarning(UserWarning):
    """The answer is right, but came by a slower way than the model or machine promised."""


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
