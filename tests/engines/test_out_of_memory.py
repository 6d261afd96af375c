"""Memory that the budget counted on may be gone. The fast engines then go on with less."""

import numpy as np
import pytest

from gpu_pfi.backend.devices import Device, Gpu
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.engines import encoded
from gpu_pfi.engines.covering import Extremes
from gpu_pfi.engines.forest import engine as forest
from tests.engines.forest.test_merged_groups import merges  # noqa: F401
from tests.support import reference
from tests.support.engines import regression, run, squared_errors
from tests.support.paths import streaming


class OutOfMemoryError(MemoryError):
    """As CuPy's is."""


def refuse(monkeypatch, owner, name, condition, error=OutOfMemoryError):
    """Make a function raise when its arguments meet the condition. Returns those refused."""
    original, refused = getattr(owner, name), []

    def refusing(*arguments, **options):
        if condition(*arguments):
            refused.append(arguments)
            raise error("Out of memory allocating 512 bytes" * (error is OutOfMemoryError))
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, refusing)
    return refused


def check(engine, device, n_rows=24, groups=None):
    model, X, y = regression(engine, n_rows, 3)
    features = groups and dict(enumerate(groups))
    result = run(model, X, y, device, n_repeats=1, n_jobs=1, engine=engine, features=features)
    reference.assert_matches(result, squared_errors(model, X, y, groups, 1), 1e-6)


@pytest.mark.parametrize("engine", ["forest", "linear"])
def test_a_table_that_cannot_be_uploaded_stays_where_it_is(engine, device, monkeypatch):
    refused = refuse(monkeypatch, Dataset, "table_on", lambda *_: True)
    check(engine, device)
    assert refused


@pytest.mark.parametrize(("fewest", "streams"), [(4, False), (1024, True)])
def test_rows_are_read_in_smaller_pieces_and_then_not_kept(fewest, streams, device, monkeypatch):
    monkeypatch.setattr(encoded, "FEWEST_ROWS", fewest)
    # The second piece fails, so the first is seen again.
    too_large = lambda _, first, values: len(values) > 12 or (first > 0 and len(values) > 6)  # noqa: E731
    refused = refuse(monkeypatch, Extremes, "add", too_large)
    with streaming(streams):
        check("forest", device)
    assert [len(values) for *_, values in refused] == [24] * (1 + streams) + [12]


def test_bins_that_cannot_be_kept_are_made_for_each_tile(device, monkeypatch):
    xp = (Gpu(0) if device == "cuda" else Device()).xp

    def is_whole(*given):
        return str(given) == str(((24, 2), np.dtype(np.int32))) and not refused

    refused = refuse(monkeypatch, xp, "empty", is_whole)
    with streaming():
        check("forest", device)


def test_groups_that_cannot_be_merged_are_walked(device, merges, monkeypatch):  # noqa: F811
    refused = refuse(monkeypatch, forest, "merge_groups", lambda *_: True)
    check("forest", device, groups=[[0, 1], [2]])
    assert refused


@pytest.mark.parametrize(("error", "attempts"), [(OutOfMemoryError, 6), (KeyError, 1)])
def test_an_error_that_stays_is_raised(error, attempts, monkeypatch):
    refused = refuse(monkeypatch, Extremes, "add", lambda *_: True, error)
    with pytest.raises(error):
        check("forest", "cpu")
    assert len(refused) == attempts
