"""Finds the kernels, and describes their arguments in a form that another process can read."""

import importlib
import pkgutil
from dataclasses import dataclass

import numpy as np

import gpu_pfi_kernels
from gpu_pfi_kernels.kernel import Kernel

CPU_ONLY = {"margins.to_margins"}
"""No engine gives these to a GPU."""


def name_of(kernel):
    return f"{kernel.body.__module__.rpartition('.')[2]}.{kernel.body.__name__}"


def every_kernel():
    modules = pkgutil.walk_packages(gpu_pfi_kernels.__path__, "gpu_pfi_kernels.")
    values = [value for m in modules for value in vars(importlib.import_module(m.name)).values()]
    return {name_of(value): value for value in values if isinstance(value, Kernel)}


@dataclass(frozen=True)
class ArrayType:
    dtype: np.dtype
    ndim: int
    layout: str


def describe(value):
    """An array's `ArrayType` or a number's class; for a tuple, its class and then its parts'."""
    if isinstance(value, tuple):
        return type(value), *map(describe, value)
    if isinstance(value, np.ndarray):
        layout = "C" if value.flags.c_contiguous else "F" if value.flags.f_contiguous else "A"
        return ArrayType(value.dtype, value.ndim, layout)
    return type(value)


def example(description):
    """A value of the type described."""
    if isinstance(description, tuple):
        kind, parts = description[0], map(example, description[1:])
        return kind(*parts) if hasattr(kind, "_fields") else tuple(parts)
    if isinstance(description, ArrayType):
        shape, layout = (3,) * description.ndim, description.layout
        array = np.empty(shape, description.dtype, "F" if layout == "F" else "C")
        return array[::2] if layout == "A" else array
    return description()
