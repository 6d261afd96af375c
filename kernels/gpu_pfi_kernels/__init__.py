"""Arithmetic on plain arrays, written once for the CPU and for CUDA.

Start with `kernel`, which says how one function serves both devices. Words used throughout:

- A row's **donor** is the row from which it takes the shuffled values. `donors[source, i]` is the
  donor of row `first_row + i`; a table of one column gives every row the same donor.
- A **variant** is the data with one feature shuffled by one row of that table, its **source**.
- A **margin** is a model's output before its link function.

Two habits recur. Indices are cast to unsigned types, which drops Numba's test for a negative index
and lets loops vectorise. Intermediate integers are cast too, because compiled code widens them to
64 bits and the CUDA simulator does not.
"""
