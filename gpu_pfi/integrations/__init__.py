"""Entry points shaped for other libraries. Each module imports its own library."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def installed_by(requirement: str) -> Iterator[None]:
    """Around the imports of an optional library, so that its absence gives the way out."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{error}. Install it with: pip install "{requirement}"'
        raise ModuleNotFoundError(message, name=error.name) from None
