"""Draw a table saved by `python -m benchmarks --output TABLE`."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from benchmarks.report import times


def read_rows(table: str) -> list[dict[str, str]]:
    """The jobs of a Markdown table that ran and gave right answers, each by column name."""
    header, *lines = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in table.splitlines()
        if line.startswith("| ")
    ]
    rows = [dict(zip(header, cells, strict=True)) for cells in lines]
    return [row for row in rows if row["ratio"] and "WRONG" not in row["error"]]


def read_ratio(cell: str) -> float:
    return float(cell.partition("x")[0].replace(",", "") or "nan")


def draw(rows: list[dict[str, str]]) -> Figure:
    rows = sorted(rows, key=lambda row: read_ratio(row["ratio"]))
    ratios = [read_ratio(row["ratio"]) for row in rows]
    places = range(len(rows))
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(rows)), layout="constrained")
    ax = figure.subplots()
    ax.use_sticky_edges = False
    ax.barh(places, [ratio - 1 for ratio in ratios], 0.7, left=1, label="measured")
    targets = [read_ratio(row["target"]) for row in rows]
    ax.plot(targets, places, "|", color="0.1", markersize=11, markeredgewidth=2, label="target")
    ax.axvline(1, color="0.5", linewidth=0.8)
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    ax.set_xlabel("Times faster than scikit-learn, or than a bare loop (*) (log scale)")
    ax.set_yticks(
        places, [row["job"] + "*" * ("loop" in row["rival"]) for row in rows], parse_math=False
    )
    figures = ax.secondary_yaxis("right")
    figures.set_yticks(
        places, [f"{times(r)} in {row['gpu_pfi']}" for r, row in zip(ratios, rows, strict=True)]
    )
    for axes in (ax, figures):
        axes.tick_params(axis="y", length=0)
    ax.legend(loc="lower right", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--output", type=Path, metavar="FILE", help="by default TABLE as .png")
    options = parser.parse_args()
    figure = draw(read_rows(options.table.read_text(encoding="utf-8")))
    figure.savefig(options.output or options.table.with_suffix(".png"), dpi=120)


if __name__ == "__main__":
    main()
