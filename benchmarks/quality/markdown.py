"""Formatting of Markdown tables."""

import math
from collections.abc import Iterable, Sequence
from statistics import median


def format_number(value: float | None, spec: str = ".3f") -> str:
    if value is None:
        return ""
    if not math.isfinite(value):
        return "∞" if value > 0 else "n/a"
    return f"{value:.3g}" if spec == ".3f" and value >= 10 else format(value, spec)


def format_median(values: dict[str, float]) -> str:
    return format_number(median(values.values())) if values else ""


def format_maximum(values: dict[str, float]) -> str:
    """Format the largest value, followed by its key."""
    key = max(values, key=values.__getitem__, default=None)
    return "" if key is None else f"{format_number(values[key])} ({key})"


def format_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a titled table without its empty rows. Return "" if all rows are empty."""
    lines = [header, *(row for row in rows if any(row[1:]))]
    if len(lines) == 1:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    text = ["| " + " | ".join(map(str.ljust, line, widths, strict=True)) + " |" for line in lines]
    return "\n".join([f"### {title}", "", *text])
