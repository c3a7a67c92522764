"""CPU time of the optimal allocators beside a cvxpy model, and of the Gymnasium environment."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from allocation_model import draw_instance, solve_with_cvxpy

import netsim
from netsim.federated.optimal.solver import Solver

DRAW_COUNT = 5


def measure_ms(function: Callable[[], Any], repeat_count: int) -> float:
    function()
    start_s = time.process_time()
    for _ in range(repeat_count):
        function()
    return 1e3 * (time.process_time() - start_s) / repeat_count


def compare_solvers(count: int, shares_band: bool, seed: int) -> np.ndarray:
    """Return the milliseconds (3, 2) of each objective, for netsim and for cvxpy."""
    compute, links = draw_instance(np.random.default_rng(seed), count, 1, shares_band)
    links = [link._replace(circuit_w=link.circuit_w * (not shares_band)) for link in links]
    solver, weight_w = Solver(compute, links), count / 10
    total_s = 1.3 * (solver.compute.min_s + solver.min_upload_s)
    optimum = solver.minimize_energy(total_s, 0.0)
    budget_j = solver.compute.compute_energy_j(optimum.frequency_ghz) + optimum.links[0].energy_j
    budget_j, indices = 1.1 * budget_j, [np.arange(count)]
    oracle = partial(solve_with_cvxpy, compute, links)
    pairs = (
        (lambda: Solver(compute, links).minimize_weighted(weight_w), partial(oracle, weight_w)),
        (lambda: Solver(compute, links).minimize_energy(total_s, 0.0), partial(oracle, 0, total_s)),
        (
            lambda: Solver(compute, links).minimize_latency(budget_j, indices),
            partial(oracle, budget_j=budget_j),
        ),
    )
    is_small = count <= 100
    return np.array(
        [
            (measure_ms(solve, 5 if is_small else 1), measure_ms(peer, 1) if is_small else np.nan)
            for solve, peer in pairs
        ]
    )


def main() -> None:
    print("Continuous problem, mean ms (cvxpy's ms): weighted, min-energy, min-latency")
    for name, shares_band in (("TDMA", False), ("OFDMA", True)):
        for count in (100, 1000, 10_000):
            seeds = range(DRAW_COUNT if count == 100 else 1)
            means = np.mean([compare_solvers(count, shares_band, seed) for seed in seeds], axis=0)
            print(f"  {name}, K = {count}:", ", ".join(f"{a:.3g} ({b:.3g})" for a, b in means))

    print("A round without training, ms: fixed, weighted")
    for scheme in ("aircomp", "ofdma", "tdma"):
        for count in (100, 1000):
            scenario = {"training.enabled": False, "devices.count": count, "uplink.scheme": scheme}
            times_ms = [
                measure_ms(netsim.Simulation(scenario | {"scheduling.allocator": name}).step, 2)
                for name in ("fixed", "weighted")
            ]
            print(f"  {scheme}, K = {count}:", ", ".join(f"{value:.3g}" for value in times_ms))

    env = netsim.make_env(
        "circle_120m", {"training.enabled": False, "devices.battery_j": 1e6, "rounds": 10**6}
    )
    env.reset()
    action = {
        "devices": np.ones(20),
        "frequency_ghz": np.ones(20),
        "max_power_dbm": np.full(20, 20),
    }
    print(f"Gymnasium, K = 20: {1e3 / measure_ms(partial(env.step, action), 500):.0f} steps/s")


if __name__ == "__main__":
    main()
