"""The typed scenario, its loader, sweep files and hardware profiles."""

from netsim.config.loading import ScenarioLike, load_scenario
from netsim.config.scenario import Scenario

__all__ = ["Scenario", "ScenarioLike", "load_scenario"]
