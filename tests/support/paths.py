"""Ways to assert which path a call took. Without them, a test passes when its shortcut is off."""

import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from unittest import mock

from gpu_pfi.backend.devices import Gpu
from gpu_pfi.engines.encoded import Encoded


@contextmanager
def passes():
    """A list of the passes made, as log records with `engine`, `kernel`, `tile` and `threads`."""
    logger, handler = logging.getLogger("gpu_pfi"), BufferingHandler(float("inf"))
    handler.addFilter(lambda record: hasattr(record, "kernel"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield handler.buffer
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


@contextmanager
def taking(*kernels):
    """Assert that the block makes a pass, and that every pass takes one of these kernels."""
    with passes() as made:
        yield made
    taken = {record.kernel for record in made}
    assert taken and taken <= set(kernels), f"took {taken}, not {kernels}"


@contextmanager
def calls_of(owner, name):
    """A list of the positional arguments of each call of a function or method, which still runs."""
    calls, original = [], getattr(owner, name)

    def noting(*arguments, **options):
        calls.append(arguments)
        return original(*arguments, **options)

    with mock.patch.object(owner, name, noting):
        yield calls


@contextmanager
def streaming(expected=True):
    """Assert that a fast engine encodes each tile's rows anew, or else that it keeps them all."""
    with calls_of(Encoded, "__init__") as calls:
        yield
    assert {encoded.whole is None for encoded, *_ in calls} == {expected}


@contextmanager
def spilling(kernel, device):
    """Assert that a GPU runs this kernel's form for too little shared memory. A CPU has none."""
    with taking(kernel), calls_of(Gpu, "run") as calls:
        yield
    launched = {launch.body.__name__ for _, launch, *_ in calls}
    assert (f"{kernel}_spilled" in launched) == (device == "cuda")
