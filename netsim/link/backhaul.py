"""The backhaul between the edge servers and the cloud."""

from collections.abc import Iterable
from itertools import pairwise

from netsim.config import Scenario
from netsim.config.radio import LinkConfig
from netsim.config.scenario import CLOUD
from netsim.errors import InputError


class Backhaul:
    """The shortest-path tree for a message of `bits`, which each node stores and forwards.

    Sums merge where paths join and the model is copied where they split, so each link in use
    carries one message and nothing queues.
    """

    def __init__(self, scenario: Scenario, bits: int) -> None:
        self.bits = bits
        self.links = scenario.backhaul.links
        self.routes: list[list[str]] = [[] for _ in scenario.sites]  # each cell's link names
        if not self.links:
            return
        import networkx as nx

        graph = nx.Graph()
        graph.add_nodes_from([CLOUD, *scenario.sites])
        times_s = {name: self._compute_time_s(link) for name, link in self.links.items()}
        # Of parallel links, the fastest is added last and replaces the others.
        for name in sorted(times_s, key=lambda name: -times_s[name]):
            graph.add_edge(*self.links[name].between, name=name, time_s=times_s[name])
        paths = nx.single_source_dijkstra_path(graph, CLOUD, weight="time_s")
        for route, cell in zip(self.routes, scenario.sites, strict=True):
            if cell not in paths:
                raise InputError(f"backhaul.links: no path joins the cell {cell!r} to {CLOUD!r}")
            route += [graph.edges[hop]["name"] for hop in pairwise(paths[cell])]

    def compute_cost(self, cells: Iterable[int]) -> tuple[float, float]:
        """Return the seconds and joules of one message between the cloud and each of `cells`."""
        routes = [self.routes[cell] for cell in cells]
        times_s = [sum(self._compute_time_s(self.links[name]) for name in r) for r in routes]
        used_names = sorted({name for route in routes for name in route})
        energy_j = self.bits * sum(self.links[name].energy_j_per_bit for name in used_names)
        return max(times_s, default=0.0), energy_j

    def _compute_time_s(self, link: LinkConfig) -> float:
        return link.delay_s + (self.bits / (link.rate_mbps * 1e6) if link.rate_mbps else 0)
