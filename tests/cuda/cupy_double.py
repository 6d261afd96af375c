"""A stand-in for CuPy, on host memory, that refuses what CuPy refuses and notes every transfer."""

import contextlib
import operator
import threading
from types import SimpleNamespace

import numpy as np

to_host: list[int] = []
to_device: list[int] = []
"""The number of elements in each transfer."""

# Only names that CuPy has too. Code that needs another should check that, and add it.
FUNCTIONS = """
    abs add all any arange argmax argsort array_equal ascontiguousarray bincount broadcast_to clip
    concatenate copyto count_nonzero cumsum diff divide equal exp expm1 flatnonzero full greater
    hstack isfinite isinf isnan lexsort log log1p logaddexp matmul max maximum may_share_memory mean
    min minimum moveaxis multiply negative nonzero ones power reciprocal repeat searchsorted sign
    sort sqrt square stack subtract sum take take_along_axis tanh tile trunc unique where zeros
    zeros_like
"""
METHODS = """
    all any argmax argmin argsort astype clip copy cumsum fill max mean min partition prod ravel
    repeat reshape sort squeeze sum swapaxes take transpose var view
"""
OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"


def unwrap(value, host_arrays=False):
    """The memory behind device arrays, within any tuples and lists."""
    if isinstance(value, ndarray):
        return value.memory
    if isinstance(value, np.ndarray) and not host_arrays:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, tuple | list):
        parts = [unwrap(part, host_arrays) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value


def _wrap(value):
    if isinstance(value, tuple):
        return tuple(map(_wrap, value))
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _on_device(function):
    def call(*arguments, **options):
        if "where" in options:
            raise TypeError("Wrong arguments {'where': ...}")
        with np.errstate(all="ignore"):
            return _wrap(function(*unwrap(arguments), **{k: unwrap(v) for k, v in options.items()}))

    return call


class Device(contextlib.nullcontext):
    id = 0
    mem_info = 1 << 30, 1 << 30

    def __init__(self, index=0):
        assert index == 0
        super().__init__(self)


class Stream(contextlib.nullcontext):
    ptr = 0

    def __init__(self, non_blocking=False):
        super().__init__(self)

    def synchronize(self):
        pass


Stream.null, Stream.ptds = Stream(), Stream()


class ndarray:
    device = Device()
    __hash__ = None

    def __init__(self, memory):
        if memory.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {memory.dtype}")
        self.memory = memory

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, function, method, *arguments, **options):
        return _on_device(getattr(function, method))(*arguments, **options)

    def __dlpack__(self, **options):
        raise BufferError("Unsupported device in DLTensor.")

    def __dlpack_device__(self):
        return 2, 0

    def __len__(self):
        return len(self.memory)

    def __iter__(self):
        return (self[position] for position in range(len(self)))

    def __getitem__(self, index):
        return _wrap(self.memory[unwrap(index, host_arrays=True)])

    def __setitem__(self, index, value):
        self.memory[unwrap(index, host_arrays=True)] = unwrap(value)

    def get(self):
        to_host.append(self.size)
        return self.memory.copy()


def _define_members():
    for name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags", "T"):
        setattr(ndarray, name, property(lambda self, name=name: _wrap(getattr(self.memory, name))))
    operators = [side + name for name in OPERATORS.split() for side in ("", "r", "i")]
    operators += ["eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"]
    for name in METHODS.split() + [f"__{name}__" for name in operators]:
        setattr(ndarray, name, _on_device(getattr(np.ndarray, name)))
    for name in ("__bool__", "__float__", "__int__", "item", "tolist"):
        setattr(ndarray, name, lambda self, name=name: operator.methodcaller(name)(self.get()))
    globals().update({name: _on_device(getattr(np, name)) for name in FUNCTIONS.split()})


_define_members()


def asarray(values, dtype=None, order=None):
    if isinstance(values, ndarray):
        return ndarray(np.asarray(values.memory, dtype, order))
    to_device.append(np.size(values))
    return ndarray(np.array(values, dtype, order=order or "K"))


def from_dlpack(values):
    return ndarray(values.memory)


def empty(shape, dtype=float, order="C"):
    """Full of rubbish, as a memory pool's blocks are."""
    memory = np.empty(shape, dtype, order)
    memory.ravel("K").view(np.uint8)[:] = 0x5B
    return ndarray(memory)


def empty_like(array, dtype=None):
    return empty(array.shape, dtype or array.dtype)


class MemoryPool:
    def malloc(self, size):
        raise NotImplementedError("Arrays are in host memory. Only the choice of it is followed.")

    def free_bytes(self):
        return 0

    def get_limit(self):
        return 0

    def free_all_blocks(self):
        pass


_pool = MemoryPool()
_process, _thread = SimpleNamespace(allocator=_pool.malloc), threading.local()


def get_default_memory_pool():
    return _pool


def _get_allocator():
    return getattr(_thread, "allocator", None) or _process.allocator


def _set_allocator(allocator):
    if getattr(_thread, "allocator", None):
        raise ValueError("The global allocator cannot change inside `using_allocator`.")
    _process.allocator = allocator


@contextlib.contextmanager
def _using_allocator(allocator):
    previous, _thread.allocator = getattr(_thread, "allocator", None), allocator
    try:
        yield
    finally:
        _thread.allocator = previous


def is_available():
    return True


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    MemoryPool=MemoryPool,
    is_available=is_available,
    get_current_stream=Stream,
    get_allocator=_get_allocator,
    set_allocator=_set_allocator,
    using_allocator=_using_allocator,
)
