import numpy as np
import pandas as pd

from workbench.render import charts, heatmap


def test_downsampling_keeps_spikes_and_non_finite_values():
    series = pd.Series(np.sin(np.arange(100_000.0)))
    odd = {17: 50.0, 18: -50.0, 19: np.nan, 70_001: np.inf}
    series[list(odd)] = list(odd.values())

    downsampled_series = charts.downsample(series)

    assert len(downsampled_series) <= charts.MAX_POINTS
    assert {0, *odd, 99_999} <= set(downsampled_series.index)


def test_downsampled_timings_keep_the_slowest_step():
    frame = pd.DataFrame(2.0, range(1, 1001), list(charts.PHASE_COLORS))
    frame.loc[503] = 90.0

    bars = charts.plot_timings(frame).data[0]

    assert len(bars.x) <= 300 and set(bars.y) == {2.0, 90.0}
    assert bars.x[bars.y.index(90.0)] == 503


def test_one_outlier_does_not_set_the_color_scale():
    tokens = [{"kl": value} for value in [*[-1.0] * 99, 1e9, np.nan, None]]

    scale = heatmap.fit_scale(heatmap.TOKEN_METRICS["kl"], tokens)

    assert scale.limit == 1.0
    assert scale.get_color(1e9) == scale.get_color(1.0) != scale.get_color(-1.0)
