"""A stand-in for cuDF 26.10 over pandas. It has only the calls that were read in cuDF's source.

NaN stands for null, and integers with nulls are held in pandas' nullable dtypes.
"""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa

from tests.cuda import cupy_double as cupy


def _wrap(value):
    kind = {pd.DataFrame: DataFrame, pd.Series: Series, pd.Index: Index}
    return next((own(value) for host, own in kind.items() if isinstance(value, host)), value)


def _unwrap(value):
    return value.host if isinstance(value, _OnDevice) else cupy.unwrap(value, host_arrays=True)


def _passed_on(name):
    def call(self, *arguments, **options):
        return _wrap(getattr(self.host, name)(*map(_unwrap, arguments), **options))

    return call


class _Positions:
    def __init__(self, host):
        self._host = host

    def __getitem__(self, index):
        return _wrap(self._host.iloc[index])


class _OnDevice:
    def __init__(self, host):
        self.host = _unwrap(host)

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a host NumPy array is not allowed.")

    def __len__(self):
        return len(self.host)

    def to_pandas(self):
        return self.host.copy()

    @property
    def index(self):
        return Index(self.host.index)

    @index.setter
    def index(self, index):
        self.host.index = index.host

    shape = property(lambda self: self.host.shape)
    iloc = property(lambda self: _Positions(self.host))
    take, copy, equals, reset_index = map(_passed_on, ("take", "copy", "equals", "reset_index"))


class Index(_OnDevice):
    pass


class Series(_OnDevice):
    null_count = property(lambda self: int(self.host.isna().sum()))
    has_nulls = property(lambda self: self.null_count > 0)
    isna, dropna, fillna = map(_passed_on, ("isna", "dropna", "fillna"))

    @property
    def dtype(self):
        return getattr(self.host.dtype, "numpy_dtype", self.host.dtype)

    @property
    def cat(self):
        codes = self.host.cat.codes.astype("Int8").mask(self.host.isna())
        return SimpleNamespace(codes=Series(codes), categories=Index(self.host.cat.categories))

    @property
    def values(self):
        if self.dtype.kind not in "biuf":
            raise TypeError(f"CuPy does not support {self.dtype}")
        if not self.has_nulls:
            return cupy.ndarray(self.host.to_numpy(self.dtype))
        if self.dtype.kind == "b":
            raise ValueError("A column of booleans must have no nulls.")
        dtype = self.dtype if self.dtype.kind == "f" else np.float64
        return cupy.ndarray(self.host.to_numpy(dtype, na_value=np.nan))

    def astype(self, dtype):
        if dtype == np.int32 and self.dtype.kind == "i":  # Any cuDF column can hold nulls.
            dtype = "Int32"
        return Series(self.host.astype(dtype))  # It refuses integer categories with nulls too.

    def to_cupy(self, na_value=None):
        return (self if na_value is None else self.fillna(na_value)).values

    def to_numpy(self):
        return self.host.to_numpy()

    def to_arrow(self):
        return pa.Array.from_pandas(self.host)


class DataFrame(_OnDevice):
    columns = property(lambda self: self.host.columns)
    dtypes = property(lambda self: pd.Series({name: each.dtype for name, each in self.items()}))

    def __setitem__(self, name, series):
        self.host[name] = series.host

    def items(self):
        return ((name, Series(series)) for name, series in self.host.items())

    def memory_usage(self, index):
        return self.host.memory_usage(index=index)

    def nans_to_nulls(self):
        return self

    def to_cupy(self):
        return cupy.stack([series.values for _, series in self.items()]).T


def from_pandas(host):
    return _wrap(host.copy())
