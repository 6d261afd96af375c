"""The engines of kernel machines and neighbours."""

from functools import partial

from gpu_pfi.engines.distances.machines import KernelEngine
from gpu_pfi.engines.distances.neighbours import NeighboursEngine
from gpu_pfi.engines.from_form import from_form
from gpu_pfi.models.forms import KernelMachine, Neighbours

kernel_engine = partial(from_form, KernelMachine, KernelEngine)
neighbours_engine = partial(from_form, Neighbours, NeighboursEngine)
