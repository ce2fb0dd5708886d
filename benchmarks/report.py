#!/usr/bin/env python3
"""Turns the files that `race.py --json` wrote into Markdown tables and a chart of the leads.

    python report.py eager.json batched.json large.json --chart leads.svg

Each file is named after its group. Files of one name, in different folders, are repeated runs: each
workload shows the run with its median lead. The tables go to standard output.
"""

import argparse
import json
import math
import statistics
from collections import defaultdict
from html import escape
from pathlib import Path

from race import OWN_PROCESS, duration, finished, lead_of

COMPILERS = ("jax", "tf-xla")
HEADER = ["Workload", "tapeflow", "Best peer", "Lead", "First call", "Peer's first call"]
MEMORY_HEADER = ["Peak memory", "Leanest peer"]
NOTHING = "-"
# The chart, in pixels.
WIDTH, LABELS, MARGIN, LINE = 760, 270, 60, 18


def megabytes(size):
    return f"{size:.0f} MB"


def least(rows, figure, show, among):
    """The smallest figure among some contenders, and whose it is."""
    found = min(((row[figure], who) for who, row in rows.items() if who in among), default=None)
    return f"{show(found[0])} ({found[1]})" if found else NOTHING


def cells(name, rows, with_memory):
    good, lead = finished(rows), lead_of(rows)
    ours, peers = good.get("tapeflow"), good.keys() - {"tapeflow"}
    yield f"`{name}`"
    yield duration(ours["steady"]) if ours else "failed"
    yield least(good, "steady", duration, peers)
    yield f"{lead:.2f}" if lead else NOTHING
    yield duration(ours["first"]) if ours else NOTHING
    yield least(good, "first", duration, COMPILERS)
    if with_memory:
        yield megabytes(ours["peak_mb"]) if ours else NOTHING
        yield least(good, "peak_mb", megabytes, peers)


def summary(table):
    leads = [lead_of(rows) for rows in table.values()]
    if not leads or not all(leads):
        return "No mean: some workloads lack a time for tapeflow or for every peer."
    return f"Geometric mean lead {statistics.geometric_mean(leads):.2f}, smallest {min(leads):.2f}."


def markdown(group, table):
    with_memory = group in OWN_PROCESS
    header = HEADER + MEMORY_HEADER * with_memory
    lines = [header, ["---"] + ["--:"] * (len(header) - 1)]
    lines += [cells(name, rows, with_memory) for name, rows in table.items()]
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"### `{group}`\n\n{body}\n\n{summary(table)}\n"


def text(x, y, words, anchor="start", weight="normal"):
    style = f'text-anchor="{anchor}" font-weight="{weight}"'
    return f'<text x="{x:.0f}" y="{y + 13}" {style}>{escape(words)}</text>'


def box(x, y, width, height, colour):
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def chart(tables):
    """Bars that start from 1 on a logarithmic axis, so that a loss shows as plainly as a win."""
    leads = [lead for table in tables.values() for lead in map(lead_of, table.values()) if lead]
    low, high = math.floor(math.log2(min([1, *leads]))), math.ceil(math.log2(max([2, *leads])))
    height = LINE * (3 + sum(len(table) + 1 for table in tables.values()))

    def place(lead):
        return LABELS + (WIDTH - LABELS - MARGIN) * (math.log2(lead) - low) / (high - low)

    def bar(y, lead):
        left, right = sorted((place(1), place(lead)))
        colour = "#2a7ab9" if lead >= 1 else "#d9772b"
        return box(left, y + 3, right - left, LINE - 6, colour) + text(right + 5, y, f"{lead:.2f}")

    title = "Best peer's time over tapeflow's"
    parts = [box(0, 0, WIDTH, height, "white"), text(LABELS, 2, title, weight="bold")]
    for power in range(low, high + 1):
        x, colour = place(2**power), "#ddd" if power else "#555"
        parts.append(box(x, 2 * LINE, 1, height - 3 * LINE, colour))
        parts.append(text(x, LINE, f"1/{2**-power}" if power < 0 else str(2**power), "middle"))
    y = 2 * LINE
    for group, table in tables.items():
        parts.append(text(8, y, group, weight="bold"))
        for name, rows in table.items():
            y, lead = y + LINE, lead_of(rows)
            parts.append(text(LABELS - 8, y, name, "end"))
            parts.append(bar(y, lead) if lead else text(place(1) + 5, y, "no figure"))
        y += LINE
    frame = f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def median_runs(files):
    """For each group and workload, the run with the median lead, or the lower of the middle two."""
    runs = defaultdict(lambda: defaultdict(list))
    for file in files:
        for name, rows in json.loads(file.read_text()).items():
            runs[file.stem][name].append(rows)

    def middle(repeats):
        return sorted(repeats, key=lambda rows: lead_of(rows) or 0)[(len(repeats) - 1) // 2]

    return {
        group: {name: middle(repeats) for name, repeats in table.items()}
        for group, table in runs.items()
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path, help="write the chart to this SVG file")
    args = parser.parse_args()
    tables = median_runs(args.files)
    print("\n".join(markdown(group, table) for group, table in tables.items()), end="")
    if args.chart:
        args.chart.write_text(chart(tables))


if __name__ == "__main__":
    main()
