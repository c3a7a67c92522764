"""Receive beamforming for over-the-air aggregation, on arrays."""

from netsim.beamforming.api import METHODS, Beam, solve, solve_many
from netsim.beamforming.min_mse import MIN_MSE_METHODS, solve_min_mse
from netsim.beamforming.selection import Selection, select_devices, solve_selection
from netsim.beamforming.surface import SurfaceDesign, combine_channels, solve_surface

__all__ = [
    "METHODS",
    "MIN_MSE_METHODS",
    "Beam",
    "Selection",
    "SurfaceDesign",
    "combine_channels",
    "select_devices",
    "solve",
    "solve_many",
    "solve_min_mse",
    "solve_selection",
    "solve_surface",
]
