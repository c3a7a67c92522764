"""The optimum of FEDL (Tran, Dinh et al.), from the authors' stored results in nhatminh/FEDL."""

import numpy as np

from netsim.config.devices import HardwareProfile
from netsim.devices.processor import ComputeDemand
from netsim.federated.optimal.problem import ComputeProblem, LinkProblem
from netsim.federated.optimal.solver import Solver

DATA_BITS = np.array([42285183.15, 55696563.57, 44570296.31, 54280258.95, 56162908.65])
CYCLES_PER_BIT = np.array([28, 19, 14, 27, 24])
MIN_GHZ, MAX_GHZ = 0.3, (1.153130, 1.730235, 1.961517, 1.175341, 1.265548)
NOISE_OVER_GAIN_W = np.array([5.554526, 1.767710, 0.952769, 0.375258, 0.146095])
CAPACITANCE = 2e-28
PAYLOAD_NATS, BANDWIDTH_HZ = 25_000, 1e6
MIN_POWER_W, MAX_POWER_W = 0.2, 1.0
# By κ: compute seconds and joules, then upload seconds and joules.
PUBLISHED = {
    0.001: (4.885223, 0.051117, 1.158689, 0.231738),
    0.1: (2.565384, 0.133885, 0.366635, 0.250580),
    1.0: (1.246930, 0.558555, 0.274119, 0.271699),
    10.0: (1.246930, 0.558555, 0.273003, 0.273003),
}


def solve_fedl(time_weight_w: float) -> tuple[float, float, float, float]:
    """Return the `weighted` allocator's continuous optimum of FEDL's instance, as in PUBLISHED."""
    profiles = [
        HardwareProfile.model_validate(
            {"nominal_ghz": 1, "min_ghz": MIN_GHZ, "max_ghz": max_ghz}
            | {"voltage_curve": [[0, 0], [2, 2]], "macs_per_cycle": 1, "mac_pj": 0}
        )
        for max_ghz in MAX_GHZ
    ]
    cycles, zeros = DATA_BITS * CYCLES_PER_BIT, np.zeros(5)
    demand = ComputeDemand(cycles, CAPACITANCE / 2 * cycles * 1e9**2, zeros)
    link = LinkProblem(
        size_s=zeros + PAYLOAD_NATS / BANDWIDTH_HZ,
        unit_w=NOISE_OVER_GAIN_W,
        circuit_w=zeros,
        max_w=zeros + MAX_POWER_W,
        min_rate=np.log1p(MIN_POWER_W / NOISE_OVER_GAIN_W),
        max_rate=zeros + 100,
        signaling_s=0.0,
        channel_count=1.0,
        time_shared=True,
    )
    compute = ComputeProblem(profiles, np.arange(5), demand, zeros, zeros, zeros + np.nan)
    solver = Solver(compute, [link])
    solution = solver.minimize_weighted(time_weight_w)
    compute_j = float(solver.compute.compute_energy_j(solution.frequency_ghz).sum())
    return solution.compute_s, compute_j, solution.upload_s, float(solution.links[0].energy_j.sum())
