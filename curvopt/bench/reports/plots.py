"""Loss curves."""

import io
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


class Plot(Figure):
    """A figure that a notebook shows, with or without pyplot."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=90)
        return buffer.getvalue()


def panels(
    rows: int, columns: int, size: tuple[float, float] = (5.2, 3.9)
) -> tuple[Plot, np.ndarray]:
    """A figure and its grid of axes, each of so many inches."""
    figure = Plot(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def losses(
    axes: Axes, title: str, curves: Mapping, x: str = "step", y: str = "training loss"
) -> None:
    """Draws each name's (x, loss) pairs, on a log scale unless a loss is negative."""
    pairs = [np.reshape(curve, (-1, 2)) for curve in curves.values()]
    lines = [axes.plot(*curve.T, linewidth=1.2)[0] for curve in pairs]
    values = np.concatenate(pairs)[:, 1]
    logarithmic = np.all(values >= 0) and np.any(values > 0)
    axes.set(xlabel=x, ylabel=y, yscale="log" if logarithmic else "linear")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    for label in axes.legend(lines, list(curves), fontsize="small").get_texts():
        label.set_parse_math(False)


def bars(
    axes: Axes, title: str, seconds: Mapping[str, float], marked: Container
) -> None:
    """Draws each name's seconds, the least on top. A run that fell short has inf."""
    names = sorted(seconds, key=seconds.__getitem__, reverse=True)
    times = np.array([seconds[name] for name in names])
    colours = ["C0" if name in marked else "0.7" for name in names]
    drawn = axes.barh(names, 1e3 * np.nan_to_num(times, posinf=0), 0.6, color=colours)
    labels = [f"{1e3 * t:,.0f} ms" if np.isfinite(t) else "not reached" for t in times]
    axes.bar_label(drawn, labels, padding=3)
    axes.set_title(title, fontsize="medium", parse_math=False)
    axes.margins(x=0.3)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def zoom(axes: Any, curves: Sequence[np.ndarray]) -> None:
    """Fits the view to these curves, so that one that diverges cannot flatten them."""
    values = np.concatenate([[], *(curve[:, 1] for curve in curves)])
    shown = values[values > 0] if axes.get_yscale() == "log" else values
    if len(shown):
        if shown.max() < 10 * shown.min():
            axes.set_yscale("linear")
        axes.dataLim.intervaly = shown.min(), shown.max()
        axes.autoscale_view()
