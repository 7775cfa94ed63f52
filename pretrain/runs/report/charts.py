"""Layout of line charts in SVG coordinates."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from pretrain.utils.integers import ceil_div

PLOT_WIDTH, PLOT_HEIGHT = 440, 220  # the area inside the axes
MAX_POINTS = 600


class Series(NamedTuple):
    """The (x, y) points of one run, drawn as a line, as circles, or as vertical rules."""

    run_index: int
    points: np.ndarray  # [points, 2]
    style: Literal["line", "circles", "rules"]


class Chart(NamedTuple):
    """A chart whose points and (position, label) ticks are in SVG coordinates."""

    title: str
    x_label: str
    series: list[Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def build_chart(title: str, x_label: str, all_series: Sequence[Series], allow_log_scale: bool = False) -> Chart | None:
    """Scale series to the plot area, dropping non-finite points. Return None if no point remains.

    With `allow_log_scale`, the y-axis is logarithmic if all values are positive and span more than a factor of 30.
    """
    all_series = [series._replace(points=_select_points(series.points)) for series in all_series]
    if not (all_series := [series for series in all_series if len(series.points)]):
        return None
    x, y = np.concatenate([series.points for series in all_series]).T
    is_log_scale = allow_log_scale and 0 < 30 * y.min() < y.max()
    x_ticks = _compute_linear_ticks(0, x.max())
    y_ticks = _compute_log_ticks(y.min(), y.max()) if is_log_scale else _compute_linear_ticks(y.min(), y.max())

    def scale_coordinates(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y, (low, high) = (np.log(y), np.log(y_ticks[[0, -1]])) if is_log_scale else (y, y_ticks[[0, -1]])
        return (PLOT_WIDTH * x / x_ticks[-1]).round(1), (PLOT_HEIGHT * (high - y) / (high - low)).round(1)

    scaled = [series._replace(points=np.column_stack(scale_coordinates(*series.points.T))) for series in all_series]
    x_positions, y_positions = scale_coordinates(x_ticks, y_ticks)
    x_axis = list(zip(x_positions, map(format_number, x_ticks), strict=True))
    y_axis = list(zip(y_positions, map(format_number, y_ticks), strict=True))
    return Chart(title, x_label, scaled, x_axis, y_axis)


def format_number(value: float) -> str:
    """Format a number with four significant digits and a k, M, B or T suffix."""
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= unit:
            return f"{value / unit:.4g}{suffix}"
    return f"{value:.4g}"


def _select_points(points: np.ndarray) -> np.ndarray:
    """Drop non-finite points, and downsample a long series to each bin's minimum and maximum to preserve spikes."""
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) <= MAX_POINTS:
        return points
    bins = np.array_split(points, MAX_POINTS // 2)
    return np.concatenate([span[sorted({span[:, 1].argmin(), span[:, 1].argmax()})] for span in bins])


def _compute_linear_ticks(low: float, high: float) -> np.ndarray:
    """Return evenly spaced round numbers that enclose [low, high]."""
    span = (high - low) or abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= span / 5)
    first = math.floor(low / step)
    return step * np.arange(first, max(math.ceil(high / step), first + 1) + 1.0)


def _compute_log_ticks(low: float, high: float) -> np.ndarray:
    """Return at most seven powers of ten that enclose [low, high]."""
    min_exponent, max_exponent = math.floor(math.log10(low)), math.ceil(math.log10(high))
    step = ceil_div(max_exponent - min_exponent, 6)
    return 10.0 ** np.arange(min_exponent, max_exponent + step, step)
