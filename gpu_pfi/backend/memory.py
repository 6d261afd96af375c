"""The one budget from which every stage of a run reserves its working memory."""

import copy
from typing import Self

OPTIONAL_SHARE = 0.5
"""Of a limit, the most that goes to what only makes a run faster, such as a kept copy."""

SMALLEST_PIECE = 1 << 17
PIECE_WHEN_OVERDRAWN = 1 << 24
"""In bytes. An overdrawn run goes on until its tiles are planned, so that its error can give the
whole need. Tiny pieces would only make that error slow."""


class TooLittleMemory(ValueError):
    """Its message gives a limit that is enough."""


class Budget:
    """The bytes of `memory_limit`, or of a `share` of it, that are still free on a device."""

    def __init__(self, limit: int, share: float = 1.0) -> None:
        self._limit, self._share = limit, share
        self._required = self._optional = 0

    def copy(self) -> Self:
        """For reservations that end with one attempt or one pass."""
        return copy.copy(self)

    @property
    def left(self) -> int:
        return int(self._limit * self._share) - self._required - self._optional

    @property
    def spare(self) -> int:
        """The most that one optional reservation may take. It leaves a third for later ones."""
        pool = int(self._limit * self._share * OPTIONAL_SHARE) - self._optional
        return max(min(pool, self.left), 0) * 2 // 3

    def reserve(self, size: int) -> None:
        """Bytes that the run cannot do without. They may overdraw the budget until `require`."""
        self._required += size

    def try_reserve(self, size: int) -> bool:
        """Bytes that make the run faster. Returns whether they were granted."""
        granted = size <= self.spare
        self._optional += size * granted
        return granted

    def reserve_items(self, size: int, most: float) -> int:
        """One item of `size` bytes, and as many more as can be spared. Returns the count."""
        self.reserve(size)
        more = int(max(min(most - 1, self.spare // max(size, 1)), 0))
        self._optional += more * size
        return 1 + more

    def fitting(self, size: int) -> int:
        """How many items to work on at once, in a step that frees them before the next stage."""
        room = max(self.left, SMALLEST_PIECE) if self.left >= 0 else PIECE_WHEN_OVERDRAWN
        return max(room // 2 // max(size, 1), 1)

    def require(self, size: int) -> None:
        """Raise `TooLittleMemory` unless so many more bytes are left."""
        if size > self.left:
            enough = int((self._required + size) / (1 - OPTIONAL_SHARE) / self._share) + 2
            raise TooLittleMemory(
                f"memory_limit={self._limit:,} bytes is too small for one block of this job. "
                f"Pass about {enough:,}, or fewer rows with n_samples."
            )
