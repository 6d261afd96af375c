"""How a run is cut up to fit its memory limit."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from gpu_pfi.backend.memory import TooLittleMemory
from gpu_pfi.backend.threads import blocks
from gpu_pfi.engines.base import Engine, Tile
from gpu_pfi.inference.dependence import Dependence
from gpu_pfi.inference.row_effects import RowTally
from gpu_pfi.metrics.base import Scorer, SumScorer, WholeScorer
from gpu_pfi.shuffles.donors import Donors, Variants

CACHED_SCORES = {"cpu": 1 << 18, "gpu": 1 << 28}
"""So many predictions are sorted at once: what stays in the cache, or fills a GPU."""

KEPT_ANYWAY = {"cpu": 1 << 23, "gpu": 1 << 28}
"""So many predictions or rows' effects are kept at once, however cheap another pass would be."""

SORT_NANOSECONDS, TALLY_NANOSECONDS = 20, 4
"""Roughly what a ranking metric and an interval cost for each prediction."""

LISTED_BYTES = 160
"""What a list of tiles, or an engine's tables, hold for each variant."""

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

    narrow: bool = False
    """Whether it is for an engine from `Engine.narrowed`."""

    def stretches(self, variants: Variants) -> list[slice]:
        """The sets of variants that are gathered, each in a sweep over the rows."""
        if self.narrow:  # Most of its time goes to reading the rows, so every sweep is full.
            return blocks(len(variants), self.gathered)
        return split_variants(variants, self.gathered)


def features_in_a_pass(engine: Engine, donors: Donors, scorers: Sequence[Scorer]) -> int:
    """Reserve room for some features' sums and rows' effects, and return how many."""
    job, n_rows = engine.job, donors.n_rows
    per_feature = math.ceil(donors.count(engine.used) / max(len(engine.used), 1))
    # Each variant is listed twice while its tile is cut, and has its sums with their finishing.
    each = (2 * LISTED_BYTES + 32 * sum(scorer.n_sums for scorer in scorers)) * per_feature
    most = math.inf
    if job.data.options.by_row:
        effects = RowTally.BYTES_PER_ROW * n_rows * len(scorers)
        job.budget.reserve(3 * effects)  # The baseline's losses, and one feature's finishing.
        if job.data.row_data.within is not None or job.data.row_data.clusters is not None:
            job.budget.reserve(Dependence.BYTES_PER_ROW * n_rows * len(scorers))
        each += effects
        most = _worth_keeping(engine, TALLY_NANOSECONDS) / per_feature
        most = max(most, KEPT_ANYWAY[job.device.kind] / n_rows / 2)
    return job.budget.reserve_items(each, min(most, len(engine.used)))


def make_plan(
    engine: Engine, donors: Donors, scorers: Sequence[Scorer], n_variants: int, n_rows: int,
    narrow: bool = False,
) -> Plan:  # fmt: skip
    """The engine's best tile, shrunk until it fits: in rows, then variants, then threads."""
    job, budget = engine.job, engine.job.budget.copy()
    tile, threads = engine.best_tile(n_variants, donors), engine.threads(n_variants * n_rows)
    tile = Tile(tile.variants, min(tile.rows, n_rows))
    whole = [scorer for scorer in scorers if isinstance(scorer, WholeScorer)]
    gathered, scored, scoring_threads = n_variants, 1, 0
    if whole:
        scoring = max(each.bytes_per_prediction for each in whole) + 24 * job.data.options.by_row
        cached = max(min(CACHED_SCORES[job.device.kind] // n_rows, n_variants), 1)
        # Kept variants spare whole passes, so scoring takes only a part of what can be spared.
        for_scoring = budget.spare // (8 if narrow else 2)
        wanted = min(cached * max(threads, 1), 1 + for_scoring // (scoring * n_rows))
        at_once = budget.reserve_items(scoring * n_rows, wanted)
        scoring_threads = min(threads, at_once)
        scored = at_once // max(scoring_threads, 1)
        kept = engine.row_bytes * n_rows * len({scorer.output for scorer in whole})
        most = max(
            _worth_keeping(engine, SORT_NANOSECONDS),
            KEPT_ANYWAY[job.device.kind] / (n_rows * job.width),
            min(donors.n_repeats + 1, 16),
            at_once,
        )
        each, most = kept + donors.bytes_per_variant, min(most, n_variants)
        gathered = budget.reserve_items(each, most)
        if narrow:  # Nothing asks for memory after this but the tiles.
            workable = Tile(2 * gathered, min(4 * WORKABLE_ROWS, n_rows))
            tiles = engine.tile_bytes(workable, donors) * max(threads, 1)
            # On the CPU, threads' buffers are freed before the scoring, whose memory they may use.
            lent = at_once * scoring * n_rows if threads and job.device.kind == "cpu" else 0
            room = budget.left - max(max(tiles, budget.left // 5) - lent, 0)
            more = int(max(min(most - gathered, room // each), 0))
            budget.reserve(more * each - lent)
            gathered += more
            tile = engine.best_tile(gathered, donors)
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

    while needed() > budget.left:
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
            budget.require(needed())
    return Plan(tile, threads, gathered, scored, scoring_threads, narrow)


def narrowed(
    engine: Engine, donors: Donors, scorers: Sequence[Scorer], plan: Plan, n_variants: int
) -> tuple[Engine, Plan]:
    """Where memory is so short that it takes many sweeps, the engine's form for those."""
    is_short = 2 * plan.gathered < min(n_variants, _worth_keeping(engine, SORT_NANOSECONDS))
    if is_short and (narrow := engine.narrowed(donors)):
        with suppress(TooLittleMemory):
            return narrow, make_plan(narrow, donors, scorers, n_variants, donors.n_rows, True)
    return engine, plan


def _worth_keeping(engine: Engine, nanoseconds: float) -> float:
    """The variants, each costing a row so long, beside which a pass's own cost is a tenth."""
    return 10 * engine.pass_nanoseconds() / nanoseconds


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
