"""How a run is cut up to fit its memory limit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpu_pfi.backend.threads import blocks
from gpu_pfi.engines.base import Engine, Job, Tile
from gpu_pfi.inference.row_effects import RowTally
from gpu_pfi.metrics.base import Scorer, SumScorer, WholeScorer
from gpu_pfi.shuffles.donors import Donors, Variants

CACHED_SCORES = {"cpu": 1 << 18, "gpu": 1 << 28}
KEPT_ANYWAY = {"cpu": 1 << 23, "gpu": 1 << 28}
"""So many predictions or rows' effects are kept at once, however cheap another pass would be."""

SORT_NANOSECONDS, TALLY_NANOSECONDS = 20, 4
"""Roughly what a ranking metric and an interval cost for each prediction."""

LISTED_BYTES = 160
"""What an engine's tables hold for each variant of a tile."""

WORKABLE_ROWS = 256
"""An error asks for the memory of such a tile: smaller ones spend their time in Python."""


class Plan(NamedTuple):
    tile: Tile
    threads: int

    gathered: int
    """How many variants have all their rows kept at once, for metrics that need them whole."""

    scored: int
    """How many of those a thread scores at once."""

    scoring_threads: int

    features: int
    """How many features have their rows' effects kept at once."""


def make_plan(
    engine: Engine, donors: Donors, scorers: Sequence[Scorer], n_variants: int, by_row: bool
) -> Plan:
    job, n_rows = engine.job, donors.n_rows
    left = job.memory - job.owed - engine.resident_bytes
    # Each variant of a sweep has its place in some lists, and its sums with their finishing.
    n_sums = sum(scorer.n_sums for scorer in scorers)
    per_feature = math.ceil(n_variants / max(len(engine.used), 1))
    listed = (64 + 32 * n_sums) * per_feature
    features = max(1, min(left // (8 * listed), len(job.groups)))
    left -= features * listed
    side = "cpu" if job.device.name == "cpu" else "gpu"
    anyway = KEPT_ANYWAY[side] / n_rows
    if by_row:
        each = RowTally.BYTES_PER_ROW * n_rows * len(scorers)
        worth_keeping = _worth_keeping(engine, TALLY_NANOSECONDS) / per_feature
        features = int(
            max(1, min(left // (2 * each) - 3, features, max(worth_keeping, anyway / 2)))
        )
        left -= (features + 3) * each

    tile = engine.best_tile(n_variants, donors)
    threads = engine.threads(n_variants * n_rows)
    whole = [scorer for scorer in scorers if isinstance(scorer, WholeScorer)]
    gathered, scored, scoring_threads = n_variants, 1, 0
    if whole:
        kept = engine.row_bytes * n_rows * len({scorer.output for scorer in whole})
        kept += donors.bytes_per_variant
        scoring = (max(scorer.bytes_per_prediction for scorer in whole) + 24 * by_row) * n_rows
        at_once = max(1, left // 4 // scoring)
        scoring_threads = min(threads, at_once)
        cached = CACHED_SCORES[side] // n_rows
        scored = max(1, min(cached, at_once // max(scoring_threads, 1), n_variants))
        left -= scored * scoring * max(scoring_threads, 1)
        worth_keeping = max(_worth_keeping(engine, SORT_NANOSECONDS), anyway / job.width)
        worth_keeping = max(worth_keeping, min(donors.n_repeats + 1, 16), scored * scoring_threads)
        gathered = int(max(1, min(2 * left // 3 // kept, n_variants, worth_keeping)))
        left -= gathered * kept
        tile = Tile(min(tile.variants, gathered), tile.rows)

    summing = [scorer for scorer in scorers if isinstance(scorer, SumScorer)]
    per_prediction = job.width * max((scorer.bytes_per_prediction for scorer in summing), default=0)
    per_variant = sum(scorer.bytes_per_variant for scorer in summing)

    def needed() -> int:
        scorers_need = tile.variants * (tile.rows * per_prediction + per_variant)
        scorers_need += LISTED_BYTES * tile.variants
        each = engine.tile_bytes(tile, donors) + scorers_need
        each += donors.n_sources(tile.variants) * donors.bytes_per_source
        # Tiles of two sets of variants may be under way in each thread.
        return (each + 2 * tile.variants * donors.bytes_per_variant) * max(threads, 1)

    while needed() > left:
        rows_may_shrink = tile.rows > 1 and not engine.whole_rows
        if rows_may_shrink and (tile.rows >= 2 * engine.good_rows or tile.variants == 1):
            tile = Tile(tile.variants, (tile.rows + 1) // 2)
        elif tile.variants > 1:
            tile = Tile((tile.variants + 1) // 2, tile.rows)
        elif threads > 1:
            threads -= 1
            tile = engine.best_tile(gathered, donors)
        else:
            tile = Tile(1, max(tile.rows, min(WORKABLE_ROWS, n_rows)))
            # Of any more memory, whole variants take three quarters and rows' effects half.
            share = (1 + 3 * bool(whole)) * (1 + by_row)
            raise TooLittleMemory(job.memory - left + share * needed())
    return Plan(tile, threads, gathered, scored, scoring_threads, features)


def _worth_keeping(engine: Engine, nanoseconds: float) -> float:
    """The variants, each costing a row so long, beside which a pass's own cost is a tenth."""
    return 10 * engine.pass_nanoseconds() / nanoseconds


class TooLittleMemory(Exception):
    """Holds the bytes that a small plan would take, with those that the job owes."""


def require_memory(job: Job, needed: int) -> None:
    if needed + job.owed > job.memory:
        raise TooLittleMemory(needed + job.owed)


def split_variants(variants: Variants, size: int) -> list[slice]:
    """Stretches of at most `size` variants, cut between features wherever a feature fits."""
    parts, start = [], 0
    for _, at in variants.runs() if len(variants) > size else ():
        if at.stop - start > size and at.start > start:
            parts.append(slice(start, at.start))
            start = at.start
        if at.stop - start > size:
            parts += [slice(start + p.start, start + p.stop) for p in blocks(at.stop - start, size)]
            start = at.stop
    return parts + [slice(start, len(variants))] * (start < len(variants))
