"""Plotting a signal with block characters, with a marker at the onset step."""

import numpy as np
import pandas as pd

from workbench.render.formats import format_number

_ROW_COUNT, _EIGHTHS = 5, " ▁▂▃▄▅▆▇█"
_LOG_RATIO = 100
"""A positive series whose peak is this many times its median is drawn on a log scale."""


def render_curve(series: pd.Series, title: str, width: int, onset: int | None = None) -> list[str]:
    """Return the plot's lines, or none if `series` has fewer than 3 finite values.

    Each column is the mean of its steps, or their maximum on a log scale.
    """
    series = series.loc[np.isfinite(series)]
    if len(series) < 3:
        return []
    positive_median = series.loc[series > 0].median()
    is_log = series.min() >= 0 and series.max() > _LOG_RATIO * positive_median
    column_indices = np.arange(len(series)) * width // len(series)
    column_groups = series.groupby(column_indices)
    columns = (
        (column_groups.max() if is_log else column_groups.mean()).reindex(range(width)).ffill()
    )
    columns = columns.clip(positive_median / 10) if is_log else columns
    values = np.log(columns.to_numpy()) if is_log else columns.to_numpy()
    heights = 1 + np.round((8 * _ROW_COUNT - 1) * (values - values.min()) / (np.ptp(values) or 1))
    labels = [format_number(columns.max()), *[""] * (_ROW_COUNT - 2), format_number(columns.min())]
    if labels[0] == labels[-1]:
        labels[0] = ""
    margin = max(map(len, labels))
    rows = [
        "".join(_EIGHTHS[int(eighths)] for eighths in np.clip(heights - 8 * row, 0, 8))
        for row in reversed(range(_ROW_COUNT))
    ]
    steps = (
        f"{title}, steps {series.index[0]} to {series.index[-1]}{', log scale' if is_log else ''}"
    )
    lines = [f"{'':>{margin}}  {steps}"]
    lines += [f"{label:>{margin}} │{row}" for label, row in zip(labels, rows, strict=True)]
    if onset is not None and onset > series.index[0]:
        onset_column = column_indices[min(int(series.index.searchsorted(onset)), len(series) - 1)]
        lines.append(f"{'':>{margin + 2 + onset_column}}↑ step {onset}")
    return lines
