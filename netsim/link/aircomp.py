"""Over-the-air aggregation. docs/model.md derives what is computed here."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from netsim.config.radio import MIN_MSE_METHODS
from netsim.core.records import Floats, Mask
from netsim.core.rng import create_rng
from netsim.core.units import db_to_linear
from netsim.core.vectors import Vector, convert_like, create_zeros, sample_normal
from netsim.errors import InputError
from netsim.link import power
from netsim.link.blocks import (
    Blocks,
    build_interleaver,
    get_estimated_csi,
    get_true_csi,
    lay_out_blocks,
)
from netsim.link.combining import unwhiten_beams, whiten_channels
from netsim.link.interference import compute_cross_amplitudes
from netsim.link.uplink import Design, Plan, Request, Transmission

MIN_INDEPENDENT_FRACTION = 1e-6  # of an update's variance, which keeps a min-mse problem regular


@dataclass(frozen=True)
class Transceiver:
    """Both ends of the link in each of B blocks. The estimate is mᴴy / √η."""

    blocks: Blocks
    beam: NDArray[np.complex128]  # (B, N) m
    eta: Floats  # (B,) inf where nothing arrives
    transmit: NDArray[np.complex128]  # (B, n) b
    noise_variance: Floats  # (B,) of each real parameter
    weights: Floats  # (n,) and
    power_w: Floats  # (n,) of the plan that it was designed for
    aligned: bool  # whether every device arrives with exactly its weight, given the true CSI

    def compute_amplitudes(self, h: NDArray[np.complex128]) -> NDArray[np.complex128]:
        """(B, n) The factor on each device's normalized update, through channels (B, n, N)."""
        response = np.einsum("bi,bki->bk", self.beam.conj(), h)
        return response * self.transmit / np.sqrt(2 * self.eta)[:, None]

    def compute_mse(
        self, h: NDArray[np.complex128], request: Request, cross: NDArray | None = None
    ) -> float:
        """Noise, misalignment, and other cells' updates with the amplitudes `cross` (B, M)."""
        excess = self.compute_amplitudes(h) - self.weights * request.std
        excess = excess if cross is None else np.hstack([excess, cross])
        misalignment = compute_sum_power(excess, request.correlation)
        symbols = np.array(self.blocks.symbols)
        return float(symbols @ (self.noise_variance + misalignment) / symbols.sum())


def compute_sum_power(amplitudes: NDArray[np.complex128], correlation: float) -> Floats:
    """(B,) The variance of a sum of normalized updates with the factors `amplitudes` (B, n)."""
    independent = np.sum(np.abs(amplitudes) ** 2, axis=1)
    return (1 - correlation) * independent + correlation * np.abs(amplitudes.sum(axis=1)) ** 2


def compute_target_mse(request: Request, weights: Floats) -> float:
    """Return `uplink.mse_target`, or else `uplink.mse_target_db` of the weighted updates' power."""
    config, signal_power = request.scenario.uplink, np.sum((weights * request.std) ** 2)
    return config.mse_target or float(signal_power * db_to_linear(config.mse_target_db))


def compute_channel_scale(request: Request, weights: Floats) -> Floats:
    """Return the factors (..., n) that turn channels into the effective ones of zero forcing."""
    phi, limit_w = math.sqrt(2) * weights * request.std, request.max_power_w
    # A device with a lower power limit is, to the beam, one with a weaker channel.
    return np.sqrt(limit_w / (limit_w.max() or 1)) / np.where(phi > 0, phi, 1)


def scale_power(request: Request, plan: Plan, factor: Floats) -> Plan:
    """Multiply the powers of each block by `factor` (B,), and keep the weights that arrive."""
    link: Transceiver = plan.transceiver
    transmit = link.transmit * np.sqrt(factor)[:, None]
    power_w = _compute_mean_power_w(request, link.blocks, np.abs(transmit) ** 2)
    link = replace(link, eta=link.eta * factor, noise_variance=link.noise_variance / factor)
    link = replace(link, transmit=transmit, power_w=power_w)
    return replace(plan, power_w=power_w, transceiver=link)


def plan_upload(request: Request) -> Plan:
    """Design the beams and powers, and if a key says so the set of devices."""
    config, blocks = request.scenario.uplink, lay_out_blocks(request)
    csi = get_estimated_csi(request, blocks)
    members = np.ones(len(request.devices), bool)
    trials: list[Design] = []
    if config.select_most_devices and request.std.any():
        members, selection = _select_most_devices(request, blocks, csi)
        trials, budget_s = [selection], request.design_budget_s - selection.delay_s
        request = replace(request, design_budget_s=budget_s)
    while members.any():
        plan = _design_transceiver(request, blocks, csi, members)
        if not config.select_by_mse or _meets_target(plan.mse_designed, config.mse_target):
            return replace(plan, designs=(*trials, *plan.designs))
        trials += [replace(design, used=False) for design in plan.designs]
        members[_find_costliest_device(plan.transceiver, csi, request.max_power_w)] = False
    zeros = np.zeros(len(members))
    return Plan(zeros, zeros, tuple(trials))


def complete_plan(request: Request, plan: Plan) -> Plan:
    """Give a plug-in's plan the transceiver that sends at exactly its powers and weights."""
    link: Transceiver | None = plan.transceiver
    if not plan.weights.any() or (
        link is not None
        and np.array_equal(link.weights, plan.weights)
        and np.array_equal(link.power_w, plan.power_w)
    ):
        return plan
    blocks = lay_out_blocks(request)
    csi = get_estimated_csi(request, blocks)
    weights = np.broadcast_to(plan.weights, csi.shape[:2])
    power_w = weights * 0 + plan.power_w * (plan.weights * request.std > 0)
    designs: list[Design] = []
    if link is not None and (link.power_w[plan.power_w > 0] > 0).all():
        # A changed AirComp plan keeps its beams, and the shape of its powers over the blocks.
        beam, scale = link.beam[: len(csi)], power_w / np.where(link.power_w > 0, link.power_w, 1)
        power_w = np.minimum(np.abs(link.transmit[: len(csi)]) ** 2 * scale, request.max_power_w)
    else:
        beam, designs = _design_beams(
            replace(request, max_power_w=plan.power_w), blocks, csi, weights * (power_w > 0)
        )
    link = _build_transceiver(request, blocks, csi, beam, weights, power_w, plan.weights)
    link = replace(link, power_w=plan.power_w)
    mse = link.compute_mse(csi[blocks.design_index], request)
    plan = replace(plan, designs=(*plan.designs, *designs), mse_designed=mse, transceiver=link)
    return _add_feedback(plan, blocks)


def predict_mse(request: Request, plan: Plan) -> float | None:
    """The expected error of one parameter, through the true channels."""
    link: Transceiver | None = plan.transceiver
    if link is None or not link.blocks.fits:
        return None
    if link.aligned and plan.interferers is None:
        symbols = np.array(link.blocks.symbols)
        return float(symbols @ link.noise_variance / symbols.sum())
    h = get_true_csi(request, plan, link.blocks)
    return link.compute_mse(h, request, compute_cross_amplitudes(request, plan))


def receive_sum(request: Request, plan: Plan, sent: Transmission) -> Vector:
    """The exact sum plus its noise, misalignment and interference, in O(d) work for each device."""
    link: Transceiver | None = plan.transceiver
    if link is None or not link.blocks.fits:
        raise InputError(
            f"uplink.scheme: AirComp's receive() needs grants that hold {request.parameters:,} "
            "values at two to a symbol, and a plan with a beam. Override receive() too, or "
            "keep the inherited grants() and plan()."
        )
    size, pairs = request.parameters, math.ceil(request.parameters / 2)
    like, xp = sent.exact, array_namespace(sent.exact)
    block = np.zeros(1, np.int32)
    if len(link.eta) > 1:
        block = build_interleaver(request.scenario.seed, link.blocks.symbols)
    block = convert_like(block, like)
    error = sample_normal(sent.rng, 2 * pairs, like).view(xp.complex64)
    error *= convert_like(np.sqrt(link.noise_variance).astype(np.float32), like)[block]

    def add_updates(updates: Iterable[Vector], factors: NDArray, mean: Floats, std: Floats) -> None:
        """Add each normalized update to `error`, with its factor (B, n) in each block."""
        nonlocal error
        factors = factors / np.where(std > 0, std, np.inf)
        gains = convert_like(np.ascontiguousarray(factors.T, np.complex64), like)
        centered = create_zeros(2 * pairs, like)
        for k, update in enumerate(updates):
            if factors[:, k].any():
                xp.subtract(update, float(mean[k]), out=centered[:size])
                error += centered.view(xp.complex64) * gains[k][block]

    if not link.aligned:
        amplitudes = link.compute_amplitudes(get_true_csi(request, plan, link.blocks))
        excess = amplitudes - plan.weights * request.std
        add_updates(sent.updates, excess, request.mean, request.std)
    if (cross := compute_cross_amplitudes(request, plan)) is not None:
        add_updates(sent.interfering_updates, cross, plan.interferers.mean, plan.interferers.std)
    return like + error.view(xp.float32)[:size]


def get_reception_inputs(request: Request, plan: Plan) -> tuple[Any, ...]:
    """Return all that `receive_sum` reads of the radio. Change the two functions together."""
    link: Transceiver | None = plan.transceiver
    if link is None:
        return ("aircomp",)
    amplitudes = None
    if not link.aligned:
        amplitudes = link.compute_amplitudes(get_true_csi(request, plan, link.blocks))
    inputs = "aircomp", link.blocks.fits, link.blocks.symbols, link.noise_variance, amplitudes
    if plan.interferers is None:
        return inputs
    return *inputs, plan.interferers.devices, compute_cross_amplitudes(request, plan)


def _design_transceiver(
    request: Request, blocks: Blocks, csi: NDArray[np.complex128], members: Mask
) -> Plan:
    scenario, limit_w = request.scenario, request.max_power_w
    config = scenario.uplink
    present = _apply_truncation(request, csi, members) | (members & (request.std == 0))  # (D, n)
    weights = _normalize(request.weights * present.any(axis=0))
    block_weights = _normalize(weights * present) * (request.std > 0)  # (D, n)
    beam, designs = _design_beams(request, blocks, csi, block_weights)

    sending = block_weights > 0
    response = np.einsum("bi,bki->bk", beam.conj(), csi)  # mᴴh
    noise = blocks.noise_w * np.sum(np.abs(beam) ** 2, axis=1)
    if request.covariance is not None:
        noise = blocks.noise_w * np.vecdot(beam, np.matvec(request.covariance, beam)).real
    with np.errstate(divide="ignore", invalid="ignore"):
        q = limit_w * np.abs(response / (block_weights * request.std)) ** 2 / 2
        q = np.where(sending, q, np.inf)
        if config.power_control in ("threshold", *MIN_MSE_METHODS):
            level = power.compute_threshold_level(
                q, noise, block_weights, request.std, request.correlation
            )
        elif config.power_control == "back-off":
            level = power.compute_back_off_level(q, noise, compute_target_mse(request, weights))
        else:
            level = power.compute_zero_forcing_level(q)
        power_w = np.where(sending, limit_w * np.minimum(1, level[:, None] / q), 0)

    link = _build_transceiver(request, blocks, csi, beam, block_weights, power_w, weights)
    ideal_csi = scenario.channel.csi == "perfect" and not scenario.channel.phase_error_deg
    inverts = config.power_control in ("zero-forcing", "back-off")
    link = replace(link, aligned=ideal_csi and inverts)
    mse = link.compute_mse(csi[blocks.design_index], request) if weights.any() else None
    return _add_feedback(Plan(weights, link.power_w, tuple(designs), mse, transceiver=link), blocks)


def _add_feedback(plan: Plan, blocks: Blocks) -> Plan:
    """Each device needs a complex coefficient for each design, sent after that design's pilots."""
    message_count = len(blocks.slots) if blocks.pilot_slots else 1
    value_count = max(2 * blocks.design_count // message_count, plan.feedback_values)
    return replace(plan, feedback_values=value_count, feedback_messages=message_count)


def _design_beams(
    request: Request, blocks: Blocks, csi: NDArray[np.complex128], weights: NDArray
) -> tuple[NDArray[np.complex128], list[Design]]:
    """(D, N) The beams for the devices of positive `weights` (D, n), with their design rows."""
    scale, targets = compute_channel_scale(request, weights), None
    if request.scenario.uplink.power_control in MIN_MSE_METHODS:
        # Dividing by the weight that arrives cancels the misalignment of what the updates have in
        # common. The beam trades the noise against the rest.
        independent = max(1 - request.correlation, MIN_INDEPENDENT_FRACTION)
        scale = np.sqrt(independent * request.max_power_w / blocks.noise_w)
        targets = math.sqrt(independent) * weights * request.std
    rng = create_rng(request.scenario.seed, "beam", request.channels.round)
    seed = int(rng.integers(2**31))
    effective = whiten_channels(csi, request.covariance) * scale[..., None]
    beam, designs = request.beamformer.design(
        effective, weights * request.std > 0, seed, request.design_budget_s, targets
    )
    return unwhiten_beams(beam, request.covariance), designs


def _select_most_devices(
    request: Request, blocks: Blocks, csi: NDArray[np.complex128]
) -> tuple[Mask, Design]:
    """The most devices (n,) that zero forcing serves within the target, at `request.weights`."""
    target, members = compute_target_mse(request, request.weights), request.std == 0
    effective = (csi * compute_channel_scale(request, request.weights)[:, None])[:, ~members]
    max_value = 2 * target * request.max_power_w.max() / blocks.noise_w
    budget_s = request.design_budget_s / 2  # the beams follow
    members[request.std > 0], design = request.beamformer.select(effective, max_value, budget_s)
    return members, design


def _build_transceiver(
    request: Request,
    blocks: Blocks,
    csi: NDArray[np.complex128],
    beam: NDArray[np.complex128],
    block_weights: Floats,
    power_w: Floats,
    weights: Floats,
) -> Transceiver:
    """Align the phases of powers (D, n), and scale the sum so that its total weight is right."""
    response = np.einsum("bi,bki->bk", beam.conj(), csi)
    std = np.where(request.std > 0, request.std, np.inf)
    arriving = np.sum(np.abs(response) * np.sqrt(power_w / 2) / std, axis=1)
    expected = block_weights @ (request.std > 0)
    eta = np.divide(arriving, expected, out=np.full(len(csi), np.inf), where=arriving > 0) ** 2
    noise_variance = blocks.noise_w * np.sum(np.abs(beam) ** 2, axis=1) / (2 * eta)
    transmit = np.sqrt(power_w) * np.exp(-1j * np.angle(response))

    index = blocks.design_index
    mean_w = _compute_mean_power_w(request, blocks, power_w[index])
    per_block = (beam[index], eta[index], transmit[index], noise_variance[index])
    return Transceiver(blocks, *per_block, weights, mean_w, aligned=False)


def _compute_mean_power_w(request: Request, blocks: Blocks, power_w: Floats) -> Floats:
    """(n,) The mean over the upload of the powers (B, n), and of the pilots between blocks."""
    limit_w = request.max_power_w
    pilots = len(blocks.slots) - 1 if blocks.pilot_slots else 0  # slots, at full power
    radiated = blocks.fraction @ power_w * blocks.slots.sum()
    return np.minimum((radiated + limit_w * power_w.any(0) * pilots) / blocks.end_slot, limit_w)


def _apply_truncation(request: Request, csi: NDArray[np.complex128], members: Mask) -> Mask:
    """(D, n) The members that truncated inversion lets send in each block."""
    config = request.scenario.uplink
    if config.power_control != "truncated":
        return np.broadcast_to(members, csi.shape[:2])
    gain = np.mean(np.abs(csi) ** 2, axis=2)
    if config.truncation_gain_db is None:
        return members & (gain >= np.median(gain[:, members], axis=1, keepdims=True) / 2)
    return members & (gain >= db_to_linear(config.truncation_gain_db))


def _normalize(weights: Floats) -> Floats:
    total = weights.sum(axis=-1, keepdims=True)
    return weights / np.where(total > 0, total, 1)


def _meets_target(mse: float | None, target: float | None) -> bool:
    return mse is None or target is None or mse <= target * (1 + 1e-9)


def _find_costliest_device(link: Transceiver, csi: NDArray, limit_w: Floats) -> int:
    """The device whose constraint has the largest multiplier, summed over the blocks.

    At an optimum, m is a combination of the channels of the devices that bind, and the part of
    ‖m‖² that each accounts for is what leaving it out would save, to first order.
    """
    cost = np.zeros(len(limit_w))
    used = np.abs(link.transmit) ** 2 / limit_w
    for block in np.flatnonzero(used.any(axis=1)):
        binding = np.flatnonzero(used[block] >= used[block].max() * (1 - 1e-3))
        h, m = csi[link.blocks.design_index[block], binding], link.beam[block]
        directions = h / np.linalg.norm(h, axis=1, keepdims=True)
        parts = np.linalg.lstsq(directions.T, m)[0] * (directions @ m.conj()) / np.vdot(m, m).real
        cost[binding] += link.blocks.fraction[block] * link.noise_variance[block] * np.abs(parts)
    return int(np.argmax(np.where(used.any(axis=0), cost, -1)))
