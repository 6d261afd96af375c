"""The batches of a torch DataLoader, gathered into one X and y without disturbing training."""

import copy
import math
import random
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import HostArray, is_instance, to_device_of
from gpu_pfi.data.conversion import as_vector, parts_of, with_parts
from gpu_pfi.options import ROW_OPTIONS, Options, is_whole

Choose: TypeAlias = Callable[[int], HostArray | None]
"""From a number of rows to the ascending positions that `n_samples` picks; None for all."""

_Piece: TypeAlias = list[Any]
"""Some rows: an entry for each part of the inputs, and then one for y."""


def is_loader(X: Any) -> bool:
    return is_instance(X, "torch.utils.data", "DataLoader")


class Gathered(NamedTuple):
    X: Any
    y: Any

    n_rows: int
    """In the whole loader."""

    rows: HostArray | None
    """The positions of the rows that were kept; None if all were."""

    in_order: bool
    """Whether positions are those of the data set, rather than of one pass over the loader."""

    def paired_options(self, options: Options) -> dict[str, Any]:
        given = {name: getattr(options, name) for name in ROW_OPTIONS}
        return {name: self.paired(each, name) for name, each in given.items() if each is not None}

    def paired(self, values: Any, argument: str) -> Any:
        """Of values for each row of the data set, a copy of those for the rows that were kept."""
        if not self.in_order:
            raise ValueError(
                f"{argument} cannot be paired with the rows of X, a DataLoader that has its own "
                "order. Pass a plain DataLoader(dataset, batch_size) over a data set that is "
                "indexed, or pass X and y as tensors."
            )
        array = as_vector(values, argument)
        if len(array) != self.n_rows:
            raise ValueError(
                f"{argument} has {len(array):,} rows but the DataLoader gives {self.n_rows:,}. "
                "Pass one for each of its rows, in the order of its data set."
            )
        return array.copy() if self.rows is None else array[to_device_of(self.rows, array)]


def gather(loader: Any, y: Any, options: Options, choose: Choose) -> Gathered:
    """The rows that `n_samples` asks for. `y` may only be a key of batches that are dicts."""
    if not isinstance(y, str | None):
        raise _y_beside_loader()
    batches, sample = _Batches(y), _Sample(options)
    with _own_random_state(loader, options.seed) as private:
        n_rows, rows = _count_if_plain(private), None
        ordered = n_rows > 0 or _is_sequential(private)
        # Another collate function may drop or add rows, so only its batches can be counted.
        if n_rows and private.collate_fn is sys.modules["torch"].utils.data.default_collate:
            rows = choose(n_rows)
        if n_rows:  # A shuffled loader too is read in the order of its data set.
            wanted = np.arange(n_rows) if rows is None else rows
            size = private.batch_sampler.batch_size
            in_order = [wanted[at : at + size].tolist() for at in range(0, len(wanted), size)]
            vars(private)["batch_sampler"] = in_order
        for batch in private:
            sample.add(batches.split(batch), keep_all=rows is not None)
    if not sample.n_seen:
        raise ValueError("X is a DataLoader that gives no rows. Shuffling needs at least 2.")
    if rows is None:
        n_rows = sample.n_seen
        if (chosen := choose(n_rows)) is not None:
            rows = sample.shrink(len(chosen))
    *parts, targets = sample.joined()
    return Gathered(batches.inputs(parts), targets, n_rows, rows, ordered)


def _y_beside_loader() -> TypeError:
    return TypeError(
        "y is given, but X is a DataLoader, whose batches hold the targets. Leave out y, or pass "
        "X and y as tensors."
    )


def _iterates_plainly(loader: Any) -> bool:
    return type(loader).__iter__ is sys.modules["torch"].utils.data.DataLoader.__iter__


def _is_sequential(loader: Any) -> bool:
    """Whether it hands on the items of its data set in order, each being a batch already."""
    sequential = type(loader.sampler) is sys.modules["torch"].utils.data.SequentialSampler
    return sequential and loader.batch_sampler is None and _iterates_plainly(loader)


def _count_if_plain(loader: Any) -> int:
    """The rows of a loader that goes once through its data set, shuffled or not; else 0."""
    data, batches = sys.modules["torch"].utils.data, loader.batch_sampler
    if type(batches) is not data.BatchSampler or not _iterates_plainly(loader):
        return 0
    sampler = batches.sampler
    if type(sampler) is data.SequentialSampler:
        return len(sampler) - (len(sampler) % int(batches.batch_size) if batches.drop_last else 0)
    shuffles = type(sampler) is data.RandomSampler and not sampler.replacement
    return len(sampler) if shuffles and len(sampler) == len(sampler.data_source) else 0


@contextmanager
def _own_random_state(loader: Any, seed: int) -> Iterator[Any]:
    """Yield a copy of the loader. What it or its data set draws from is seeded, then put back."""
    torch, seed = sys.modules["torch"], seed % 2**32
    batches = loader.batch_sampler
    holders = loader, loader.sampler, batches, getattr(batches, "sampler", None)
    found = [getattr(holder, "generator", None) for holder in holders]
    generators = [torch.default_generator, *(g for g in found if isinstance(g, torch.Generator))]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])

    private = object.__new__(type(loader))
    # Persistent workers may be in the middle of an epoch of training.
    vars(private).update(vars(loader), _iterator=None, persistent_workers=False)
    vars(private).update(pin_memory=False, in_order=True)
    with suppress(Exception):  # A sampler may count its epochs. Some cannot be copied.
        shared = {id(each): each for each in (loader, loader.dataset, *generators)}
        samplers = {name: vars(loader)[name] for name in ("sampler", "batch_sampler")}
        vars(private).update(copy.deepcopy(samplers, shared))

    with ExitStack() as restoring:
        for generator in generators:
            restoring.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        restoring.callback(random.setstate, random.getstate())
        restoring.callback(np.random.set_state, np.random.get_state(legacy=False))  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        yield private


class _Batches:
    """Takes batches apart, checks that they are alike, and puts their parts together again."""

    def __init__(self, target: str | None) -> None:
        self._target = target
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._empty: Any = None

    def split(self, batch: Any) -> _Piece:
        inputs, y = self._inputs_and_y(batch)
        # Collating turns a tuple of tensors into a list.
        if isinstance(inputs, list | tuple) and not hasattr(inputs, "_fields"):
            inputs = list(inputs) if _is_text(inputs) else tuple(inputs)
        parts = parts_of(inputs)
        named = {f"input {key!r}": part for key, part in parts.items()} or {"the input": inputs}
        named["y"] = y
        shapes = {name: _shape(part, name) for name, part in named.items()}
        if len({shape[0] for shape in shapes.values()}) > 1:
            raise ValueError(
                f"The parts of a batch of X differ in their numbers of rows: {shapes}. Give the "
                "DataLoader a batch_size, and make the rows the first axis of each part."
            )
        if not self._shapes:
            self._shapes = shapes
            self._empty = with_parts(inputs, dict.fromkeys(parts)) if parts else None
        self._check_alike(shapes)
        return [named[name] for name in self._shapes]

    def _inputs_and_y(self, batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, Mapping):
            if self._target not in batch:
                raise ValueError(
                    f"The batches of X are dicts with the keys {list(batch)}. Pass y=the key of "
                    "the targets, or a DataLoader of (inputs, y)."
                )
            inputs = {key: part for key, part in batch.items() if key != self._target}
            return with_parts(batch, inputs), batch[self._target]
        if self._target is not None:
            raise _y_beside_loader()
        if not isinstance(batch, list | tuple) or len(batch) < 2 or _is_text(batch):
            raise ValueError(
                "The batches of X hold no targets. Pass a DataLoader of (inputs, y), such as "
                "DataLoader(TensorDataset(X, y), batch_size=256)."
            )
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]

    def _check_alike(self, shapes: dict[str, tuple[int, ...]]) -> None:
        if shapes.keys() != self._shapes.keys():
            raise ValueError(
                f"One batch of X holds {list(self._shapes)}, and another {list(shapes)}. Give "
                "every batch the same parts."
            )
        for name, first in self._shapes.items():
            if shapes[name][1:] != first[1:]:
                raise ValueError(
                    f"The batches of X differ in shape: {name} is {first} in one and "
                    f"{shapes[name]} in another. A shuffle moves values between batches, so pad "
                    "them all to one length."
                )

    def inputs(self, parts: Sequence[Any]) -> Any:
        if self._empty is None:
            return parts[0]
        keys: Iterable[Hashable] = parts_of(self._empty)
        return with_parts(self._empty, dict(zip(keys, parts, strict=True)))


def _is_text(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(v, str | bytes) for v in values)


def _shape(part: Any, name: str) -> tuple[int, ...]:
    is_array = isinstance(part, np.ndarray | sys.modules["torch"].Tensor)
    if is_array and part.ndim:
        return tuple(part.shape)
    if isinstance(part, list | tuple) and all(map(np.isscalar, part)):
        return (len(part),)
    raise TypeError(
        f"In a batch of X, {name} is a {type(part).__name__} with no axis of rows. Pass a "
        "DataLoader with a batch_size, whose inputs are a tensor or one flat tuple or dict of "
        "tensors, and whose y is one tensor."
    )


class _Sample:
    """A uniform sample of a stream of unknown length: the rows with the lowest random keys."""

    def __init__(self, options: Options) -> None:
        self._asked: Any = None if options.n_samples == -1 else options.n_samples
        self._random = np.random.default_rng(options.seed)
        self._pieces: list[_Piece] = []  # Each starts with the rows' positions and keys.
        self._highest_key = 1.0
        self._n_held = self.n_seen = 0

    def add(self, piece: _Piece, keep_all: bool) -> None:
        keys = self._random.random(len(piece[0]))
        kept = np.flatnonzero(keys < self._highest_key)
        if len(kept):  # Taking copies, which matters where a data set reuses its buffers.
            self._pieces.append([self.n_seen + kept, *(_take(e, kept) for e in (keys, *piece))])
        self.n_seen += len(keys)
        self._n_held += len(kept)
        if self._asked is not None and not keep_all and self._n_held > 1.5 * self._room():
            self.shrink(self._room())

    def _room(self) -> int:
        if is_whole(self._asked):
            return int(self._asked)
        # A fraction's last key is not known until the end, so six standard deviations are spare.
        expected = float(self._asked) * self.n_seen
        return math.ceil(expected + 6 * math.sqrt(expected)) + 32

    def shrink(self, count: int) -> HostArray:
        """Keep this many rows, and return their positions."""
        whole = self._merged()
        kept = np.sort(np.argsort(whole[1])[:count])
        self._pieces, self._n_held = [[_take(entry, kept) for entry in whole]], len(kept)
        self._highest_key = float(whole[1][kept].max())
        return np.asarray(whole[0][kept])

    def joined(self) -> _Piece:
        return self._merged()[2:]

    def _merged(self) -> _Piece:
        self._pieces = [[_concatenate(entries) for entries in zip(*self._pieces, strict=True)]]
        return self._pieces[0]


def _take(entry: Any, rows: HostArray) -> Any:
    if isinstance(entry, list | tuple):
        return [entry[row] for row in rows.tolist()]
    return entry[rows] if isinstance(entry, np.ndarray) else entry.detach()[rows]


def _concatenate(entries: Sequence[Any]) -> Any:
    if len(entries) == 1:
        return entries[0]
    if isinstance(entries[0], list):
        return list(chain.from_iterable(entries))
    if isinstance(entries[0], np.ndarray):
        return np.concatenate(entries)
    return sys.modules["torch"].cat(entries)
