"""Formats the records of the GPU benchmark as a table."""

from collections.abc import Iterable
from statistics import median

from benchmarks.gpu.measurement import Record
from benchmarks.quality.markdown import format_table

_HEADER = [
    *("model", "optimizer", "compile, s", "median step, ms", "mean step, ms", "held-out loss"),
    *("steps", "time ÷ Adam's", "difference from CPU"),
]


def format_report(records: Iterable[Record]) -> str:
    """Format one row per workload and optimizer. Of two records of one kind, the later counts."""
    results: dict[tuple[str, str], Record] = {}
    for record in records:
        result = results.setdefault((record["workload"], record["optimizer"]), {})
        result |= {"cpu_losses": record["losses"]} if record["is_reference"] else record
    rows = []
    for (workload_name, optimizer_name), result in results.items():
        if "held_out" not in result:
            continue
        adam = results[workload_name, "adam"]
        ratio = f"{result['seconds'] / adam['seconds']:.2f}"
        pairs = zip(result["losses"], result.get("cpu_losses", ()), strict=False)
        differences = [abs(loss / cpu_loss - 1) for loss, cpu_loss in pairs]
        cells = [
            f"{result['compile_seconds']:.0f}",
            f"{1e3 * median(result['step_seconds']):.1f}",
            f"{1e3 * result['seconds'] / result['step_count']:.1f}",
            f"{result['held_out']:.3f}",
            str(result["step_count"]),
            ratio if result["held_out"] <= adam["held_out"] else "not reached",
            f"{max(differences):.0e}" if differences else "",
        ]
        rows.append([workload_name, optimizer_name, *cells])
    return format_table("Time to tuned Adam's held-out loss", _HEADER, rows)
