"""The kernels of the forest engine.

With a row's other values held, a forest is a step function of any one column, which jumps only at
that column's thresholds. So a shuffled row needs no new prediction from the roots. A call goes:

1. `binning` replaces values by their bins between the thresholds.
2. One of three kernels adds up the leaves of `trees`, for each row and variant. They give the same
   integers: `steps` (which runs a `program`) and `trace` build each column's step function, and
   `walk` follows the donors down each tree. `walk` can serve some variants beside either.
3. `margins` scales those integers to floats.
"""
