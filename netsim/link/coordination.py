"""The joint planning of cells that share a band. docs/radio.md describes the iterations."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from netsim.core.records import Floats
from netsim.link import aircomp
from netsim.link.blocks import get_estimated_csi, get_true_csi
from netsim.link.interference import (
    Interferers,
    compute_covariance,
    compute_cross_amplitudes,
    get_cross_csi,
)
from netsim.link.uplink import Grants, Plan, Request

MAX_BEAM_ITERATIONS = 6
MAX_LEVEL_ITERATIONS = 500
MAX_POWER_ITERATIONS = 30
UNDAMPED_GRANT_ITERATIONS = 3
TOLERANCE = 0.01  # an iteration that gains less than this fraction is the last


def plan_analog_cells(
    requests: Sequence[Request], plan_cell: Callable[[Request], Plan], backs_off: bool
) -> list[Plan]:
    """Let all cells design at once against the others' last plans, and return the best iterate.

    The first iterate ignores the interference, so the result is never worse than that.
    """
    requests = [
        replace(request, design_budget_s=request.design_budget_s / MAX_BEAM_ITERATIONS)
        for request in requests
    ]
    iterates = [[plan_cell(request) for request in requests]]
    if not all(plan.weights.any() for plan in iterates[0]):
        return _plan_without_silent_cells(requests, iterates[0], plan_cell, backs_off)
    devices = Interferers.from_plans(requests, iterates[0]).devices
    csi = [get_cross_csi(*pair, devices, True) for pair in zip(requests, iterates[0], strict=True)]
    best_index, best_cost = 0, (np.inf, np.inf)
    for index in range(MAX_BEAM_ITERATIONS):
        if backs_off:
            iterates[index] = _raise_levels(requests, iterates[index], csi)
        error, power_w = cost = _compute_cost(requests, iterates[index], csi, backs_off)
        threshold = best_cost[0] * (1 - TOLERANCE), best_cost[1] * (1 - TOLERANCE)
        has_gained = error < threshold[0] or (error <= best_cost[0] and power_w < threshold[1])
        if cost < best_cost:
            best_index, best_cost = index, cost
        if not has_gained or index == MAX_BEAM_ITERATIONS - 1:
            break
        covariances = _compute_analog_covariances(requests, iterates[index], csi)
        iterates.append(
            [
                plan_cell(replace(request, covariance=covariance))
                for request, covariance in zip(requests, covariances, strict=True)
            ]
        )
    return [
        replace(
            history[best_index],
            designs=tuple(
                replace(design, used=design.used and index == best_index)
                for index, plan in enumerate(history)
                for design in plan.designs
            ),
        )
        for history in zip(*iterates, strict=True)
    ]


def attach_interferers(requests: Sequence[Request], plans: Sequence[Plan]) -> list[Plan]:
    """Return the plans with the signals of all cells, and with those in `mse_designed`."""
    plans, active = list(plans), [i for i, plan in enumerate(plans) if plan.weights.any()]
    if len(active) < 2:
        return plans
    interferers = Interferers.from_plans([requests[i] for i in active], [plans[i] for i in active])
    for index in active:
        request, plan = requests[index], replace(plans[index], interferers=interferers)
        cross = compute_cross_amplitudes(request, plan, estimated=True)
        mse = plan.transceiver.compute_mse(_get_own_csi(request, plan, True), request, cross)
        plans[index] = replace(plan, mse_designed=mse)
    return plans


def compute_error_covariance(
    requests: Sequence[Request], plans: Sequence[Plan], cell_weights: Floats, estimated: bool
) -> float:
    """Return what the MSE of the cells' weighted sum has beyond that of independent errors.

    Every cell's error holds the same updates, so interference correlates the errors.
    """
    if (interferers := plans[0].interferers) is None:
        return 0.0
    correlation = float(cell_weights @ [request.correlation for request in requests])
    total, separate = np.zeros_like(interferers.transmit), np.zeros(len(interferers.transmit))
    for request, plan, weight in zip(requests, plans, cell_weights, strict=True):
        excess = compute_cross_amplitudes(request, plan, estimated)
        assert excess is not None
        own = plan.transceiver.compute_amplitudes(_get_own_csi(request, plan, estimated))
        own_mask = request.channels.cell[interferers.devices] == request.cell
        excess[:, own_mask] = own - plan.weights * request.std
        total += weight * excess
        separate += weight**2 * aircomp.compute_sum_power(excess, request.correlation)
    covariance = aircomp.compute_sum_power(total, correlation) - separate
    return float(np.average(covariance, weights=plans[0].transceiver.blocks.symbols))


def anticipate_digital_interference(
    requests: Sequence[Request], create_grants: Callable[[Request], Grants]
) -> list[Request]:
    """Return the requests with a covariance that bounds the interference of the resulting grants.

    Grants and interference depend on each other. After a few plain iterations, the assumed duty
    cycles only grow, by a doubling margin, so the search ends with grants that carry their bits.
    """
    coupled = [replace(request, covariance=None) for request in requests]
    if len(requests) < 2:
        return coupled
    h, power_w = _get_channels_by_cell(requests), np.concatenate([r.max_power_w for r in requests])
    assumed = np.zeros((len(requests), len(power_w)))
    for iteration in itertools.count(-UNDAMPED_GRANT_ITERATIONS):
        duty = _compute_duty_cycles([create_grants(request) for request in coupled])
        if (duty <= assumed).all():
            break
        if iteration >= 0:
            duty = np.clip(duty * (1 + TOLERANCE * 2**iteration), assumed, 1)
        assumed = duty
        coupled = _set_covariances(requests, h, assumed * power_w)
    return coupled


def plan_digital_cells(
    requests: Sequence[Request], plan_cell: Callable[[Request], Plan]
) -> list[Plan]:
    """Lower all powers together from their limits (Yates 1995). Every iterate fills its grants."""
    h = _get_channels_by_cell(requests)
    duty = _compute_duty_cycles([request.grants for request in requests if request.grants])
    previous_w = np.array(np.inf)
    for _ in range(MAX_POWER_ITERATIONS):
        plans = [plan_cell(request) for request in requests]
        power_w = np.concatenate([plan.power_w for plan in plans])
        if (power_w >= previous_w * (1 - TOLERANCE)).all():
            break
        requests, previous_w = _set_covariances(requests, h, duty * power_w), power_w
    return plans


def _plan_without_silent_cells(
    requests: Sequence[Request],
    plans: list[Plan],
    plan_cell: Callable[[Request], Plan],
    backs_off: bool,
) -> list[Plan]:
    active = [index for index, plan in enumerate(plans) if plan.weights.any()]
    if len(active) > 1:
        coupled = plan_analog_cells([requests[index] for index in active], plan_cell, backs_off)
        for index, plan in zip(active, coupled, strict=True):
            plans[index] = plan
    return plans


def _get_own_csi(request: Request, plan: Plan, estimated: bool) -> NDArray[np.complex128]:
    blocks = plan.transceiver.blocks
    if estimated:
        return get_estimated_csi(request, blocks)[blocks.design_index]
    return get_true_csi(request, plan, blocks)


def _compute_amplitudes_by_cell(plans: Sequence[Plan], csi: list[NDArray]) -> list[NDArray]:
    """Return the factor (B, M) on each other device's normalized update, in each cell."""
    transmit = np.hstack([plan.transceiver.transmit for plan in plans])
    return [
        replace(plan.transceiver, transmit=transmit).compute_amplitudes(h)
        for plan, h in zip(plans, csi, strict=True)
    ]


def _sum_by_cell(requests: Sequence[Request], values: NDArray) -> NDArray:
    """Sum `values` (B, M, ...) over each cell's devices, to (B, C, ...)."""
    starts = np.cumsum([0] + [len(request.devices) for request in requests[:-1]])
    return np.add.reduceat(values, starts, axis=1)


def _compute_analog_covariances(
    requests: Sequence[Request], plans: Sequence[Plan], csi: list[NDArray]
) -> list[NDArray]:
    """Return each cell's covariance (D, N, N). Correlated updates of one cell add coherently.

    The phase between two interfering cells is left out, since their next designs change it.
    """
    blocks, correlation = plans[0].transceiver.blocks, requests[0].correlation
    transmit = np.hstack([plan.transceiver.transmit for plan in plans])[:, :, None]
    covariances = []
    for h in csi:
        signals = (h * transmit)[: blocks.design_count]
        common = np.sqrt(correlation) * _sum_by_cell(requests, signals)
        signals = np.hstack([np.sqrt(1 - correlation) * signals, common])
        covariances.append(compute_covariance(signals, blocks.noise_w))
    return covariances


def _compute_cost(
    requests: Sequence[Request], plans: Sequence[Plan], csi: list[NDArray], backs_off: bool
) -> tuple[float, float]:
    """Return the cells' total error, which back-off counts only above its target, and power."""
    error = 0.0
    amplitudes = _compute_amplitudes_by_cell(plans, csi)
    for request, plan, cross in zip(requests, plans, amplitudes, strict=True):
        mse = plan.transceiver.compute_mse(_get_own_csi(request, plan, True), request, cross)
        floor = aircomp.compute_target_mse(request, plan.weights) * (1 + 1e-4) * backs_off
        error += len(request.devices) ** 2 * max(mse, floor)
    return error, sum(float(plan.power_w.sum()) for plan in plans)


def _raise_levels(requests: Sequence[Request], plans: list[Plan], csi: list[NDArray]) -> list[Plan]:
    """Scale each cell's powers, for its beams, until all meet their target or are at a limit."""
    correlation, pairs = requests[0].correlation, list(zip(requests, plans, strict=True))
    amplitudes = _compute_amplitudes_by_cell(plans, csi)
    # (B, receiving cell, sending cell)
    incoherent = np.stack([_sum_by_cell(requests, np.abs(a) ** 2) for a in amplitudes], axis=1)
    coherent = np.stack([_sum_by_cell(requests, a) for a in amplitudes], axis=1)
    noise = np.column_stack([plan.transceiver.noise_variance for plan in plans])  # (B, C)
    target = np.array([aircomp.compute_target_mse(r, plan.weights) or 1 for r, plan in pairs])
    used = [(np.abs(p.transceiver.transmit) ** 2 / r.max_power_w).max(axis=1) for r, p in pairs]
    max_scale = 1 / np.where(noise > 0, np.column_stack(used), 1)
    scale = np.ones_like(noise)
    for _ in range(MAX_LEVEL_ITERATIONS):
        error = noise + (1 - correlation) * np.matvec(incoherent, scale)
        error += correlation * np.abs(np.matvec(coherent, np.sqrt(scale))) ** 2
        previous, scale = scale, np.where(noise > 0, np.minimum(error / target, max_scale), 1)
        if np.allclose(scale, previous, rtol=1e-8, atol=0):
            break
    return [aircomp.scale_power(*pair, factor) for pair, factor in zip(pairs, scale.T, strict=True)]


def _get_channels_by_cell(requests: Sequence[Request]) -> list[NDArray[np.complex128]]:
    """Return the channels (F, M, N) from all devices to each cell, at the pilots."""
    devices = np.concatenate([request.devices for request in requests])
    return [r.channels.true(devices, r.pilot_s, r.cell)[0] for r in requests]


def _compute_duty_cycles(grants: Sequence[Grants]) -> Floats:
    """Return the mean fraction (C, M) of each cell's upload in which another's device sends."""
    slots = [cell_grants.sum_by_device(cell_grants.slots) for cell_grants in grants]
    cell = np.repeat(np.arange(len(grants)), [len(cell_slots) for cell_slots in slots])
    end_slots = np.array([max(cell_grants.end_slot, 1) for cell_grants in grants], float)
    duty = np.concatenate(slots) / np.maximum(end_slots[:, None], end_slots[cell])
    return np.minimum(duty, 1) * (cell != np.arange(len(grants))[:, None])


def _set_covariances(
    requests: Sequence[Request], h: list[NDArray], power_w: Floats
) -> list[Request]:
    """`power_w` (C, M) is each device's mean power during each cell's upload."""
    noise_w = requests[0].grid.noise_w
    return [
        replace(request, covariance=compute_covariance(cross * np.sqrt(mean_w)[:, None], noise_w))
        for request, cross, mean_w in zip(requests, h, power_w, strict=True)
    ]
