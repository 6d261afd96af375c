"""The conversions that tables, adapters and readers share."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpu_pfi.data.conversion import as_array, frame_columns, input_array, series_values
from gpu_pfi.models.adapters.tensors import NoTensor, NotNumbers, as_tensor

LIBRARIES = ["pandas", "polars", "pyarrow"]
RANDOM = np.random.default_rng(0)
MISSING = RANDOM.random(30) < 0.3
NUMBERS = pd.DataFrame(
    {
        "float": RANDOM.normal(size=30).astype(np.float32),
        "small": RANDOM.integers(-100, 100, 30).astype(np.int8),
        "flag": RANDOM.random(30) < 0.5,
        "count": pd.Series(RANDOM.integers(0, 2**40, 30), dtype="Int64").mask(MISSING),
        "answer": pd.Series(RANDOM.random(30) < 0.5, dtype="boolean").mask(MISSING),
    }
)


def in_library(frame, library):
    if library == "pandas":
        return frame
    table = pytest.importorskip("pyarrow").Table.from_pandas(frame)
    return table if library == "pyarrow" else pytest.importorskip("polars").from_arrow(table)


def cell_by_cell(frame):
    return [[np.nan if cell is pd.NA else float(cell) for cell in frame[name]] for name in frame]


@pytest.mark.parametrize("library", LIBRARIES)
def test_readers_and_modules_see_the_same_numbers(library):
    frame, expected = in_library(NUMBERS, library), cell_by_cell(NUMBERS)
    assert_array_equal([column.values for column in frame_columns(frame, library)], expected)
    pytest.importorskip("torch")
    assert_array_equal(as_tensor(frame).numpy().T, expected)


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_codes_of_a_category_stand_for_its_values(library):
    words = pd.Series(RANDOM.choice(["b", "a", "c"], 30), dtype="category").mask(MISSING)
    frame = in_library(words.to_frame("word"), library)
    (column,) = frame_columns(frame, library)
    expected = [None if pd.isna(word) else word for word in words]
    assert [[*column.labels, None][code] for code in column.values] == expected
    assert series_values(frame["word"]).tolist() == expected


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_frame_becomes_a_tensor_only_if_no_value_changes(library):
    torch = pytest.importorskip("torch")
    whole = pd.DataFrame({"id": [2**53 + 1, 1], "flag": [True, False]})
    assert as_tensor(in_library(whole, library)).tolist() == [[2**53 + 1, 1], [1, 0]]
    assert as_tensor(in_library(NUMBERS[["small", "flag"]], library)).dtype == torch.int64
    with pytest.raises(NoTensor, match=f"whole number {2**53 + 1}"):
        as_tensor(in_library(whole.assign(size=0.5), library))
    for other in pd.to_datetime(["2020-01-01", "2020-01-02"]).as_unit("ns"), ["1", "2"]:
        with pytest.raises(NotNumbers, match="column 'other'"):
            as_tensor(in_library(whole.assign(other=other), library))


def test_float16_is_viewed_as_input_and_widened_as_output():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([[0.5, 3.0]], dtype=torch.float16, requires_grad=True)
    assert input_array(tensor, "X").ctypes.data == tensor.data_ptr()
    for narrow in tensor, tensor.bfloat16():
        assert_array_equal(as_array(narrow), np.float32([[0.5, 3.0]]), strict=True)
