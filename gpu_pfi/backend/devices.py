"""The two devices: all that differs between NumPy on the CPU and CuPy on a GPU."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_pfi.backend.allocators import pooled, using
from gpu_pfi.backend.arrays import Array, to_current_gpu, to_host
from gpu_pfi.backend.cgroups import memory_within_limits
from gpu_pfi_kernels.kernel import Kernel

_IDLE_STREAMS: defaultdict[int, list[Any]] = defaultdict(list)


@dataclass(frozen=True)
class Device:
    """The CPU."""

    kind = "cpu"

    team_memory = 256 * 1024 // 4
    """The int32 of fast memory that a team may count on."""

    @property
    def name(self) -> str:
        return "cpu"

    @property
    def xp(self) -> Any:
        return np

    def put(self, array: Array, dtype: Any = None) -> Array:
        """The array on this device, C-contiguous; itself if it is so already."""
        return np.ascontiguousarray(to_host(array), dtype)

    def aligned_bytes(self, size: int) -> Array:
        """Starting on a cache line, so that no vector load straddles two."""
        memory = np.empty(size + 64, np.uint8)
        return memory[-memory.ctypes.data % 64 :][:size]

    def lanes(self, kernel: Kernel) -> int:
        return 1

    def teams(self, kernel: Kernel, n_items: int) -> int:
        """How many teams share `n_items` items."""
        return 1

    def run(
        self, kernel: Kernel, n_items: int, *arguments: Any, shared: int = 0, lanes: int = 0
    ) -> None:
        """`shared` is the length of a team's shared memory; `lanes` caps those of the kernel."""
        kernel.on_cpu(np.empty(shared, np.int32), arguments)

    def run_with_memory(
        self,
        kernels: tuple[Kernel, Kernel],
        n_items: int,
        arguments: tuple[Any, ...],
        size: int,
        workspace: "Workspace",
        lanes: int = 0,
    ) -> None:
        """Give each team `size` int32: shared memory to the first kernel if it fits, else a row of
        an array to the second."""
        self.run(kernels[0], n_items, arguments, shared=size)

    def memory_bytes(self, size: int, n_items: int) -> int:
        """What `run_with_memory` allocates."""
        return 4 * size

    def run_threads(self, kernel: Kernel, n_threads: int, *arguments: Any) -> None:
        """Run a kernel that shares its work among lanes with no regard to teams."""
        self.run(kernel, math.ceil(n_threads / self.lanes(kernel)), *arguments)

    def sort_rows(self, values: Array) -> Array:
        """Each row sorted. It may reuse `values`."""
        values.sort(axis=1)
        return values

    def free_memory(self) -> int:
        import psutil

        return memory_within_limits(int(psutil.virtual_memory().available))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Held by the calling thread while it works on this device."""
        yield

    def allocator(self) -> Any:
        """The calling thread's, for its workers to use."""
        return None

    @contextmanager
    def own_stream(self, allocator: Any) -> Iterator[None]:
        """Held by a worker thread for one task, which is complete when the block ends."""
        yield

    def wait(self) -> None:
        """Return once this thread's queued work is done."""


@dataclass(frozen=True)
class Gpu(Device):
    index: int

    kind = "gpu"

    MAX_TEAMS = 4096
    """Enough blocks to fill the largest cards several times over."""

    SPILLING_TEAMS = 256
    team_memory = 48 * 1024 // 4  # what every CUDA card gives a block without being asked

    @property
    def name(self) -> str:
        return f"cuda:{self.index}"

    @property
    def xp(self) -> Any:
        import cupy

        return cupy

    def put(self, array: Array, dtype: Any = None) -> Array:
        return self.xp.ascontiguousarray(to_current_gpu(array), dtype)

    def lanes(self, kernel: Kernel) -> int:
        return kernel.lanes

    def teams(self, kernel: Kernel, n_items: int) -> int:
        return max(1, min(n_items, self.MAX_TEAMS))

    def run(
        self, kernel: Kernel, n_items: int, *arguments: Any, shared: int = 0, lanes: int = 0
    ) -> None:
        from gpu_pfi_kernels import cuda

        shape = self.teams(kernel, n_items), min(lanes or kernel.lanes, kernel.lanes), shared
        cuda.launch(kernel, *shape, arguments, self.index, self.xp.cuda.get_current_stream().ptr)

    def run_with_memory(
        self,
        kernels: tuple[Kernel, Kernel],
        n_items: int,
        arguments: tuple[Any, ...],
        size: int,
        workspace: "Workspace",
        lanes: int = 0,
    ) -> None:
        if size <= self.team_memory:
            self.run(kernels[0], n_items, arguments, shared=size, lanes=lanes)
        else:
            spill = workspace.array("spill", (min(n_items, self.SPILLING_TEAMS), size), np.int32)
            self.run(kernels[1], len(spill), spill, arguments, lanes=lanes)

    def memory_bytes(self, size: int, n_items: int) -> int:
        return 4 * size * min(n_items, self.SPILLING_TEAMS) * (size > self.team_memory)

    def aligned_bytes(self, size: int) -> Array:
        return self.xp.empty(size, np.uint8)

    def sort_rows(self, values: Array) -> Array:
        xp = self.xp
        if values.dtype != np.float32:
            return xp.sort(values, axis=1)
        # CuPy sorts one dimension by radix and two by comparison. Keys that hold the row number
        # above the value's bits, flipped into the order of the values, need one radix sort.
        bits = values.view(np.uint32)
        sign = np.uint32(1 << 31)
        keys = xp.empty((*values.shape, 2), np.uint32)
        keys[..., 0] = bits ^ ((values.view(np.int32) >> 31).view(np.uint32) | sign)
        keys[..., 1] = xp.arange(len(values), dtype=np.uint32)[:, None]
        keys.reshape(-1).view(np.uint64).sort()
        bits = keys[..., 0]
        return (bits ^ (((~bits).view(np.int32) >> 31).view(np.uint32) | sign)).view(np.float32)

    def free_memory(self) -> int:
        free, _ = self.xp.cuda.Device(self.index).mem_info
        pool = self.xp.get_default_memory_pool()
        free += pool.free_bytes()
        if limit := pool.get_limit():
            free = min(free, limit - pool.used_bytes())
        return int(free)

    @contextmanager
    def active(self) -> Iterator[None]:
        # cuDF and cuML ignore CuPy's current stream, but keep in order with the default one.
        with self.xp.cuda.Device(self.index):
            self.wait()  # the user's own stream may still be writing the data
            with self.xp.cuda.Stream.null, pooled(self.xp):
                yield

    def allocator(self) -> Any:
        return self.xp.cuda.get_allocator()

    @contextmanager
    def own_stream(self, allocator: Any) -> Iterator[None]:
        # A stream for each task lets its copies overlap another's kernels. Streams are reused, as
        # CuPy keeps freed memory for the stream that it was used on.
        idle = _IDLE_STREAMS[self.index]
        with self.xp.cuda.Device(self.index):
            try:
                stream = idle.pop()
            except IndexError:
                stream = self.xp.cuda.Stream(non_blocking=True)
            try:
                with stream, using(self.xp, allocator):
                    yield
            finally:
                stream.synchronize()
                idle.append(stream)

    def wait(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()


def device_of(gpu_index: int | None) -> Device:
    """The device that some data is on."""
    return Device() if gpu_index is None else Gpu(gpu_index)


class Workspace(threading.local):
    """Buffers that each thread reuses from tile to tile: fresh pages cost more than their use."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[str, Array] = {}

    def array(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        """Uninitialised, and valid until this thread asks for the name again."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = self._device.aligned_bytes(size)
        return self._buffers[name][:size].view(dtype).reshape(shape)
