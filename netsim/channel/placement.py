"""The scenario's mobility model."""

from netsim.channel.mobility import Discs, GaussMarkovMobility, Mobility, RandomWaypointMobility
from netsim.config import Scenario
from netsim.config.device_arrays import get_device_array


def build_mobility(scenario: Scenario) -> Mobility:
    """Return the trajectories of `devices.positions_file`, or else motion inside discs."""
    config, center_m = scenario.devices, get_device_array(scenario, "center_m")
    if config.positions_file:
        from netsim.channel.positions_file import read_positions

        return read_positions(config, center_m[:, 2])
    radius_m, speed_mps = (get_device_array(scenario, key) for key in ("radius_m", "speed_mps"))
    discs = Discs(scenario.seed, center_m, radius_m, speed_mps)
    if config.mobility == "gauss-markov":
        return GaussMarkovMobility(discs, config.velocity_memory_s)
    return RandomWaypointMobility(discs)
