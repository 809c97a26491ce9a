"""Plots of a study's rows."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from flowmark.evaluation.studies.study import Figures

_INCHES_PER_PANEL = 3.6


def panels(count: int, *, height: float = 2.8, share_y: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure((_INCHES_PER_PANEL * count + 1, height), layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False, sharey=share_y)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def lines(panel: Axes, rows: Sequence[Figures], across: str, *columns: str) -> None:
    """Rows with the same value of `across` are repeats: each gets a dot, and the line goes through their mean."""
    places = sorted({row[across] for row in rows})
    for column in columns:
        means = [np.mean([row[column] for row in rows if row[across] == place]) for place in places]
        (line,) = panel.plot(places, means, label=_label(column))
        panel.scatter([row[across] for row in rows], [row[column] for row in rows], 14, color=line.get_color())
    panel.set_xlabel(_label(across))
    if len(columns) > 1:
        panel.legend(frameon=False)
    else:
        panel.set_ylabel(_label(columns[0]))


def dots(panel: Axes, rows: Sequence[Figures], name: str, column: str) -> None:
    """A line of the plot for each value of `name`, from the top down."""
    panel.scatter([row[column] for row in rows], [row[name] for row in rows], 20)
    panel.set_xlabel(_label(column))
    panel.yaxis.set_inverted(True)
    panel.grid(axis="y", alpha=0.3)


def drawn(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def _label(column: str) -> str:
    return column.replace("_", " ").replace("psnr", "PSNR, dB")
