"""The continuous allocation problem, against a cvxpy model."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import minimize

from netsim.config.profiles import load_profile
from netsim.devices import processor
from netsim.federated.optimal.problem import ComputeProblem
from netsim.federated.optimal.solver import Solver

MODEL = runpy.run_path(str(Path(__file__).parents[2] / "analysis/benchmarks/allocation_model.py"))
INSTANCES = [(seed, 1 + seed % 3, band) for seed in range(6) for band in (False, True)]


def compute_cost(solver, solution, time_weight_w):
    energy_j = solver.compute.compute_energy_j(solution.frequency_ghz).sum()
    energy_j += sum(link.energy_j.sum() for link in solution.links)
    return energy_j + time_weight_w * (solution.compute_s + solution.upload_s)


def draw(seed, cell_count, shares_band):
    """cvxpy's OFDMA devices all send until the end, which is optimal without circuit power."""
    compute, links = MODEL["draw_instance"](
        np.random.default_rng(seed), 12, cell_count, shares_band
    )
    return compute, [link._replace(circuit_w=link.circuit_w * (not shares_band)) for link in links]


def assert_feasible(links, solution):
    for link, result in zip(links, solution.links, strict=True):
        channels = 1 if link.time_shared else result.width
        assert result.width.sum() <= link.channel_count * (1 + 1e-5)
        assert (link.size_s / result.rate <= result.width * solution.upload_s * (1 + 1e-5)).all()
        assert (link.unit_w * np.expm1(result.rate) * channels <= link.max_w * (1 + 1e-5)).all()


@pytest.mark.parametrize(("seed", "cell_count", "shares_band"), INSTANCES)
def test_all_objectives_agree_with_cvxpy(seed, cell_count, shares_band):
    compute, links = draw(seed, cell_count, shares_band)
    solver, weight_w, oracle = (
        Solver(compute, links),
        10.0 ** (seed % 4 - 1),
        MODEL["solve_with_cvxpy"],
    )
    weighted = solver.minimize_weighted(weight_w)
    assert_feasible(links, weighted)
    expected = oracle(compute, links, weight_w)
    assert compute_cost(solver, weighted, weight_w) == pytest.approx(expected, rel=1e-4)

    total_s = (solver.compute.min_s + solver.min_upload_s) * (1.05 + seed / 5)
    min_energy = solver.minimize_energy(total_s, 0.01)
    assert_feasible(links, min_energy)
    assert min_energy.compute_s + min_energy.upload_s <= total_s * (1 + 1e-9)
    expected = oracle(compute, links, 0.01, total_s)
    assert compute_cost(solver, min_energy, 0.01) == pytest.approx(expected, rel=1e-4)

    spent_j = solver.compute.compute_energy_j(min_energy.frequency_ghz)
    budget_j = 1.1 * (spent_j + np.concatenate([link.energy_j for link in min_energy.links]))
    fastest = solver.minimize_latency(budget_j, np.split(np.arange(12), cell_count))
    assert_feasible(links, fastest)
    expected = oracle(compute, links, budget_j=budget_j)
    assert fastest.compute_s + fastest.upload_s == pytest.approx(expected, rel=1e-4)
    assert solver.minimize_latency(budget_j / 100, np.split(np.arange(12), cell_count)) is None


@pytest.mark.parametrize("seed", range(4))
def test_ofdma_with_circuit_and_signaling_power_agrees_with_slsqp(seed):
    """A device may also finish early, on a wider band. That problem is convex in the logarithms."""
    compute, (link,) = MODEL["draw_instance"](np.random.default_rng(seed), 4, 1, True)
    link, weight_w = link._replace(signaling_s=0.02, circuit_w=5 * link.circuit_w), 0.1 * 4**seed

    def unpack(x):
        width, on_s, end_s = np.exp(x[:4]), np.exp(x[4:8]), np.exp(x[8])
        rate = link.size_s / (width * on_s)
        return width, on_s, end_s, rate, link.unit_w * width * np.expm1(np.minimum(rate, 20))

    def compute_objective(x):
        _, on_s, end_s, _, power_w = unpack(x)
        return np.sum(power_w * (on_s + 0.02) + link.circuit_w * on_s) + weight_w * end_s

    def compute_slack(x):
        width, on_s, end_s, rate, power_w = unpack(x)
        return np.r_[10 - width.sum(), end_s - on_s, 5 - rate, link.max_w - power_w]

    constraints = {"type": "ineq", "fun": compute_slack}
    expected = minimize(compute_objective, np.full(9, 0.5), constraints=constraints, tol=1e-10).fun
    solution = Solver(compute, [link]).minimize_weighted(weight_w)
    actual = solution.links[0].energy_j.sum() + weight_w * solution.upload_s
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("time_weight_w", [0.1, 3, 8, 12, 20, 100])
def test_nonconvex_voltage_curve_has_the_optimum_of_a_scan(time_weight_w):
    profile, zeros = load_profile("mobile-cpu"), np.zeros(3)
    demand = processor.compute_demand(profile, np.outer([1e9, 0.97e9, 0.5e9], [1, 0, 0, 0]))
    solver = Solver(
        ComputeProblem([profile], np.zeros(3, np.intp), demand, zeros, zeros, zeros + np.nan), []
    )
    end_s = np.geomspace(solver.compute.min_s, solver.compute.max_s, 3000)[:, None]
    clocks_ghz = processor.find_least_energy_clock(profile, demand, end_s)
    costs = (
        processor.compute_energy_j(profile, demand, clocks_ghz).sum(1) + time_weight_w * end_s[:, 0]
    )
    assert compute_cost(
        solver, solver.minimize_weighted(time_weight_w), time_weight_w
    ) <= costs.min() * (1 + 1e-4)
