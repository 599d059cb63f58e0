"""Draw docs/performance.png from the model table in docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

if __name__ == "__main__":
    page = Path(__file__).parents[1] / "docs/performance.md"
    section = page.read_text("utf-8").partition("## The model")[2].partition("\n##")[0]
    rows = re.findall(r"(?m)^\| ([^|]+) \| [\d.]+ \| ([\d.]+) \(([\d.]+)-([\d.]+)\)", section)[::-1]
    names = [row[0].replace("`", "") for row in rows]
    median, low, high = ([float(row[column]) for row in rows] for column in (1, 2, 3))
    below, above = [m - v for m, v in zip(median, low, strict=True)], [v - m for m, v in zip(median, high, strict=True)]

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, median, xerr=[below, above], color=["#1f5fbf" if "ours" in name else "#aab" for name in names])
    axes.axvline(1, color="black", linewidth=0.8)
    figure.supxlabel("speed over eager PyTorch: S, batch 1, one thread (median and quartiles)", fontsize="medium")
    figure.savefig(page.with_suffix(".png"), dpi=100)
