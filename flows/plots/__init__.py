"""Pictures of models, samples and results."""

from flows.plots.calibration import plot_calibration
from flows.plots.corner import plot_corner
from flows.plots.densities import plot_density
from flows.plots.forecasts import plot_forecast
from flows.plots.ramachandran import plot_ramachandran
from flows.plots.results import (
    plot_inpainting,
    plot_interpolation,
    plot_outliers,
    plot_runs,
    plot_sweep,
)
from flows.tables.plots import plot_table

__all__ = [
    "plot_calibration",
    "plot_corner",
    "plot_density",
    "plot_forecast",
    "plot_inpainting",
    "plot_interpolation",
    "plot_outliers",
    "plot_ramachandran",
    "plot_runs",
    "plot_sweep",
    "plot_table",
]
