"""The memory that a call takes."""

import tracemalloc


def peak_bytes(call):
    call()  # imports are not the call's own memory
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
