"""Plots of runs and sweeps.

Each function draws in `ax`, or in a new Figure that is not registered with pyplot, and returns
the figure. Sizes, fonts and series colors follow matplotlib's rcParams. A function raises
NothingToPlot, an InputError, if the runs lack the data.
"""

from netsim.reporting.allocation_plots import device_rounds
from netsim.reporting.cost_plots import energy_by_kind, latency_by_phase, pareto_front
from netsim.reporting.drawing import NothingToPlot
from netsim.reporting.error_plots import error_against_prediction, error_by_round
from netsim.reporting.key_plots import against
from netsim.reporting.learning_plots import accuracy
from netsim.reporting.round_plots import resource_grid, timeline
from netsim.reporting.run_plots import batteries, device_map, participation
from netsim.reporting.series import featured

__all__ = [
    "NothingToPlot",
    "accuracy",
    "against",
    "batteries",
    "device_map",
    "device_rounds",
    "energy_by_kind",
    "error_against_prediction",
    "error_by_round",
    "featured",
    "latency_by_phase",
    "pareto_front",
    "participation",
    "resource_grid",
    "timeline",
]
