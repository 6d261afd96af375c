"""The donors: uniform, and a function of the seed, the repeat and the row count alone."""

import math

import numpy as np
import pytest
from scipy import stats

import gpu_pfi
from gpu_pfi.backend.arrays import to_host
from gpu_pfi.backend.devices import Device, Gpu
from gpu_pfi.options import Options
from gpu_pfi.shuffles.choice import sampled_rows
from gpu_pfi.shuffles.donors import Shuffles
from gpu_pfi_kernels.permutations import LARGEST_SHUFFLED

# Both generators, and for the larger one domains that it fills and that it does not.
SIZES = [LARGEST_SHUFFLED, LARGEST_SHUFFLED + 1, 4096, 5003]
UNLIKELY = 1e-4


def table(device, n_rows, repeats, rows, seed=0):
    shuffles = Shuffles(n_rows, max(repeats) + 1, seed, Gpu(0) if device == "cuda" else Device())
    return to_host(shuffles.table(np.array(repeats), rows))


def assert_uniform(cells, n_cells):
    """Neither too uneven nor too even."""
    assert cells.size >= 10 * n_cells
    chance = stats.chisquare(np.bincount(cells.ravel(), minlength=n_cells)).pvalue
    assert UNLIKELY < chance < 1 - UNLIKELY


@pytest.mark.parametrize("n_rows", [1, 2, 3, 1023, *SIZES, 100_000])
def test_every_row_gives_once(n_rows):
    donors = gpu_pfi.permutations(n_rows, 3, seed=1)
    np.testing.assert_array_equal(np.sort(donors, axis=1), np.tile(np.arange(n_rows), (3, 1)))


@pytest.mark.parametrize("n_rows", [2, 3, 4, 5])
def test_every_order_of_a_few_rows_is_equally_likely(n_rows):
    n_orders = math.factorial(n_rows)
    donors = gpu_pfi.permutations(n_rows, 500 * n_orders, seed=2)
    orders, which = np.unique(donors @ n_rows ** np.arange(n_rows), return_inverse=True)
    assert len(orders) == n_orders
    assert_uniform(which, n_orders)


@pytest.mark.parametrize("n_rows", SIZES)
def test_a_row_takes_from_every_position_equally_often(n_rows):
    for row in 0, 1, n_rows // 2, n_rows - 1:
        assert_uniform(table("cpu", n_rows, range(10 * n_rows), slice(row, row + 1)), n_rows)


@pytest.mark.parametrize("n_rows", SIZES)
@pytest.mark.parametrize("gap", [1, 2, 32, 64, 128])
def test_neighbours_have_unrelated_donors(gap, n_rows):
    donors = gpu_pfi.permutations(n_rows, 200, seed=3)
    assert_uniform((donors[:, gap:] - donors[:, :-gap]) % n_rows - 1, n_rows - 1)


@pytest.mark.parametrize("n_rows", SIZES)
def test_repeats_and_seeds_are_unrelated(n_rows):
    donors = gpu_pfi.permutations(n_rows, 200, seed=4)
    assert_uniform((donors[1:] - donors[:-1]) % n_rows, n_rows)
    assert_uniform((gpu_pfi.permutations(n_rows, 200, seed=5) - donors) % n_rows, n_rows)


@pytest.mark.parametrize("n_rows", SIZES)
def test_rows_keep_their_own_value_as_often_as_chance_has_it(n_rows):
    kept = (gpu_pfi.permutations(n_rows, 500, seed=6) == np.arange(n_rows)).sum(axis=1)
    expected = np.append(stats.poisson.pmf(range(4), 1), stats.poisson.sf(3, 1)) * len(kept)
    assert stats.chisquare(np.bincount(kept.clip(max=4)), expected).pvalue > UNLIKELY


@pytest.mark.parametrize("n_rows", [1, 7, *SIZES])
def test_any_part_on_any_device_is_that_part_of_the_whole(n_rows, device):
    whole = gpu_pfi.permutations(n_rows, 4, seed=0)
    for repeats, start, stop in ([0, 1], 0, n_rows), ([3], n_rows // 3, n_rows // 2 + 1):
        part = table(device, n_rows, repeats, slice(start, stop))
        np.testing.assert_array_equal(part, whole[repeats, start:stop])


def test_rows_past_two_billion_have_donors(device):
    n_rows, start = 5_000_000_000, 2**31 - 10
    for first in start, 2**32 - 10, n_rows - 40:
        donors = table(device, n_rows, [0, 1], slice(first, first + 40))
        assert len(np.unique(donors)) == 80
        assert donors.min() >= 0
        assert 2**32 < donors.max() < n_rows
        later = table("cpu", n_rows, [0, 1], slice(first + 20, first + 40))
        np.testing.assert_array_equal(donors[:, 20:], later)


@pytest.mark.parametrize("n_rows", [20, 2000])
def test_every_row_is_sampled_equally_often(n_rows):
    options = (Options(n_samples=n_rows // 4, seed=seed) for seed in range(400))
    samples = np.array([sampled_rows(n_rows, each) for each in options])
    assert (np.diff(samples, axis=1) > 0).all()
    counts = np.bincount(samples.ravel(), minlength=n_rows)
    # Without replacement, a count's variance is three quarters of its mean.
    spread = ((counts - 100) ** 2).sum() / 75 * (n_rows - 1) / n_rows
    assert UNLIKELY < stats.chi2.sf(spread, n_rows - 1) < 1 - UNLIKELY


@pytest.mark.parametrize(
    ("argument", "value"), [("n_rows", 0), ("n_rows", 2.5), ("n_repeats", 0), ("seed", None)]
)
def test_a_bad_argument_is_named(argument, value):
    with pytest.raises(ValueError, match=argument):
        gpu_pfi.permutations(**{"n_rows": 3, "n_repeats": 2, "seed": 0, argument: value})
