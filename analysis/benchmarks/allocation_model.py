"""The continuous allocation problem in cvxpy, and random instances of it.

It shares no code with netsim's solver, so it serves as a test oracle and as a speed baseline.
"""

import cvxpy as cp
import numpy as np

from netsim.config.devices import HardwareProfile
from netsim.devices.processor import ComputeDemand
from netsim.federated.optimal.problem import ComputeProblem, LinkProblem

MIN_GHZ, KNEE_GHZ, MAX_GHZ = 0.2, 0.8, 2.0
# The voltage over its nominal value is max(f, KNEE_GHZ), which is convex.
PROFILE = HardwareProfile(
    nominal_ghz=1,
    min_ghz=MIN_GHZ,
    max_ghz=MAX_GHZ,
    voltage_curve=((KNEE_GHZ, KNEE_GHZ), (MAX_GHZ, MAX_GHZ)),
    macs_per_cycle=1,
    mac_pj=1,
    static_power_w=0.05,
)


def draw_instance(
    rng: np.random.Generator, count: int, cell_count: int, shares_band: bool
) -> tuple[ComputeProblem, list[LinkProblem]]:
    """Return `count` devices, split evenly and in order over the cells."""
    gigacycles = rng.uniform(0.3, 1.5, count)
    demand = ComputeDemand(
        1e9 * gigacycles, gigacycles * rng.uniform(0.1, 0.5, count), np.zeros(count)
    )
    start_s, idle_w = rng.uniform(0, 0.1, count), np.full(count, 0.01)
    index, free = np.zeros(count, np.intp), np.full(count, np.nan)
    links, size = [], count // cell_count
    channel_count = 2.5 * size if shares_band else 1.0
    for _ in range(cell_count):
        link = LinkProblem(
            size_s=rng.uniform(0.5, 2, size) * channel_count / size,
            unit_w=10 ** rng.uniform(-3, -0.7, size),
            circuit_w=rng.uniform(0.02, 0.2, size),
            max_w=rng.uniform(0.5, 1.5, size),
            min_rate=np.full(size, 1e-6),
            max_rate=np.full(size, 5.0),
            signaling_s=0.0,
            channel_count=channel_count,
            time_shared=not shares_band,
        )
        links.append(link)
    return ComputeProblem([PROFILE], index, demand, start_s, idle_w, free), links


def solve_with_cvxpy(
    compute: ComputeProblem,
    links: list[LinkProblem],
    time_weight_w: float = 0.0,
    total_s: float | None = None,
    budget_j: np.ndarray | None = None,
) -> float:
    """Return the least energy + `time_weight_w` × time or, with `budget_j`, the least time."""
    gigacycles = compute.demand.cycles / 1e9
    duration_s, compute_s, upload_s = cp.Variable(len(gigacycles)), cp.Variable(), cp.Variable()
    ghz = cp.multiply(gigacycles, cp.inv_pos(duration_s))
    energy_j = cp.multiply(compute.demand.switching_j, cp.square(cp.maximum(ghz, KNEE_GHZ)))
    energy_j += cp.multiply(PROFILE.static_power_w - compute.idle_w, duration_s)
    constraints = [gigacycles / MAX_GHZ <= duration_s, duration_s <= gigacycles / MIN_GHZ]
    constraints.append(compute.start_s + duration_s <= compute_s)
    link_energies_j = []
    for link in links:
        # A device sends for on_s on `area` channel-seconds, and area · exp(size / area) ≤ bound.
        area, bound = cp.Variable(len(link.size_s)), cp.Variable(len(link.size_s))
        radiated_j = cp.multiply(link.unit_w, bound - area)
        on_s = area if link.time_shared else upload_s * np.ones(len(link.size_s))
        constraints += [cp.ExpCone(link.size_s, area, bound), area >= link.size_s / link.max_rate]
        constraints.append(radiated_j <= cp.multiply(link.max_w, on_s))
        constraints.append(cp.sum(area) <= link.channel_count * upload_s)
        link_energies_j.append(radiated_j + cp.multiply(link.circuit_w, on_s))
    if links:
        energy_j += cp.hstack(link_energies_j)
    constraints += [upload_s >= 0] + ([] if total_s is None else [compute_s + upload_s <= total_s])
    if budget_j is None:
        objective = cp.sum(energy_j) + time_weight_w * (compute_s + upload_s)
    else:
        objective, constraints = compute_s + upload_s, [*constraints, energy_j <= budget_j]
    return cp.Problem(cp.Minimize(objective), constraints).solve(cp.CLARABEL)
