"""The results as a Markdown table and as a chart."""

from __future__ import annotations

import contextlib
import statistics
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

Result = dict[str, Any]

_PEERS = ("PyTorch", "ONNX Runtime", "XNNPACK", "ncnn", "OpenVINO")
_COLUMNS = {
    "Row": -24,
    "Ours, ms": 8,
    "Layout": -6,
    "Rate": 12,
    "Of limit": 8,
    **dict.fromkeys(_PEERS, 12),
    "Ratio": 6,
    "In NCHW": 7,
}
_MANY_FAULTS = 50


def line(cells: Iterable[str], columns: Mapping[str, int] = _COLUMNS) -> str:
    """A column's width is negative if it is aligned to the left."""
    padded = (cell.rjust(n) if n > 0 else cell.ljust(-n) for cell, n in zip(cells, columns.values(), strict=True))
    return f"| {' | '.join(padded)} |"


def header(columns: Mapping[str, int] = _COLUMNS) -> str:
    rules = ("-" * (n - 1) + ":" if n > 0 else "-" * -n for n in columns.values())
    return f"{line(columns, columns)}\n{line(rules, columns)}"


def table_line(result: Result) -> str:
    ours, limit = result["ours"], result["limit"]
    arithmetic = result["bytes"] / limit["copy_bytes_per_second"] < limit["seconds"]
    amount, unit = (result["flops"], "GFLOP/s") if arithmetic else (result["bytes"], "GB/s")
    peers = (f"{result['peers'][name]['seconds'] * 1e3:.3f}" if name in result["peers"] else "" for name in _PEERS)
    return line(
        [
            result["name"],
            f"{ours['seconds'] * 1e3:.3f}",
            ours["variant"] if len(result["row"]["x"]) == 4 else "",
            f"{amount / ours['seconds'] / 1e9:.0f} {unit}",
            f"{result['share_of_limit']:.0%}",
            *peers,
            *(f"{result[key]:.2f}x" if result[key] else "" for key in ("ratio", "nchw_ratio")),
        ]
    )


def remarks(result: Result) -> list[str]:
    found = [f"{peer} gave other values and was not timed" for peer in result["wrong_peers"]]
    for name, timing in result["peers"].items():
        if timing["page_faults"] > _MANY_FAULTS:
            found.append(f"{name} had {timing['page_faults']:.0f} page faults in each call")
    return [f"{result['name']}: {remark}" for remark in found]


@contextlib.contextmanager
def going_on(name: str, failed: list[str]) -> Iterator[None]:
    """After a row that fails, the others are still worth having. The exit status tells."""
    try:
        yield
    except Exception:
        failed.append(name)
        print(f"{name} failed:\n{traceback.format_exc(-4)}", file=sys.stderr, flush=True)


def mean_and_worst(ratios: Mapping[str, float]) -> dict[str, Any]:
    worst = min(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values())
    return {"rows": len(ratios), "geometric_mean": mean, "worst": ratios[worst], "worst_row": worst}


def summary(results: Sequence[Result]) -> dict[str, dict[str, Any]]:
    """For each set of rows, the geometric mean and the worst of our ratios to the fastest peer."""
    sets: dict[str, dict[str, float]] = {}
    for result in results:
        row = result["row"]
        ratios = {row["set"]: result["ratio"], f"{row['set']}, all in NCHW": result.get("nchw_ratio")}
        if row["set"] == "core" and row["op"] == "deconv2d":
            ratios["deconv"] = result["ratio"]
        if row["set"] == "core" and row["op"] != "images2neibs":  # no peer has a real operator for those
            ratios["core without patches"] = result["ratio"]
        for name, ratio in ratios.items():
            if ratio:
                sets.setdefault(name, {})[result["name"]] = ratio
    return {name: mean_and_worst(ratios) for name, ratios in sets.items()}


def write_chart(results: Sequence[Result], title: str, path: Path) -> None:
    """Bars that start at 1x on a logarithmic axis, so that a win and a loss by one factor are equally long."""
    import matplotlib
    from matplotlib.figure import Figure

    shown = [result for result in results if result["ratio"]][::-1]
    ratios = [result["ratio"] for result in shown]
    figure = Figure(figsize=(8, 1.1 + 0.27 * len(shown)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7ab0" if ratio >= 1 else "#c8553d" for ratio in ratios]
    axes.barh([result["name"] for result in shown], [ratio - 1 for ratio in ratios], 0.7, left=1, color=colours)
    for position, result in enumerate(shown):
        label = f"  {result['ratio']:.2f}x {result['fastest_peer']}"
        axes.text(max(result["ratio"], 1), position, label, va="center", fontsize=8)
    axes.set_xscale("log")
    ticks = [0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set(xlim=(min([*ratios, 1]) / 1.2, max([*ratios, 1]) * 2.4), ylim=(-0.7, len(shown) - 0.3))
    axes.set_xlabel("Speed relative to the fastest peer, which is named beside each bar")
    axes.set_title(title, fontsize=10)
    axes.axvline(1, color="#333", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, dpi=130, metadata={"Date": None})
