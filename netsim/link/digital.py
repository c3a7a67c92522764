"""The digital uplinks, OFDMA and TDMA: every update is compressed and decoded separately."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netsim.config import Scenario
from netsim.core.records import Floats
from netsim.core.rng import create_rng
from netsim.core.vectors import Vector, convert_like, create_zeros, find_top_k
from netsim.errors import InputError
from netsim.link import coordination
from netsim.link.allocation import allocate_ofdma, allocate_tdma
from netsim.link.combining import compute_mean_gains
from netsim.link.compression import count_kept_values, count_payload_bits, quantize
from netsim.link.fading_grants import schedule_ofdma, schedule_tdma
from netsim.link.schemes import Uplink
from netsim.link.uplink import Grants, Plan, Request, Transmission


class DigitalUplink(Uplink, ABC):
    """Grants are sized for the power limit, and the server combines all its antennas."""

    allocation_fields: tuple[str, ...] = ("bits", "bandwidth_fraction")
    resource_model: str | None = None
    designs_beams = False
    decodes_updates = True

    @abstractmethod
    def allocate_grid(self, request: Request, bits: Floats, gain: Floats) -> Grants:
        """Return grants that carry `bits` (n,) over channels whose ‖h‖² is `gain` (n,)."""

    def grants(self, request: Request) -> Grants:
        return self.allocate_grid(request, _count_bits(request), compute_mean_gains(request))

    def plan(self, request: Request) -> Plan:
        if request.scenario.uplink.digital_power == "full":
            return Plan(request.weights, request.max_power_w)
        return Plan(request.weights, self._compute_min_power_w(request))

    def plan_cells(self, requests: Sequence[Request]) -> list[Plan]:
        # An overridden plan may raise its powers again, so the others must assume their limits.
        if requests[0].covariance is None or self._has_custom_plan():
            return super().plan_cells(requests)
        return coordination.plan_digital_cells(requests, self.plan)

    def anticipate_interference(
        self, requests: Sequence[Request], create_grants: Callable[[Request], Grants]
    ) -> list[Request]:
        return coordination.anticipate_digital_interference(requests, create_grants)

    def predict(self, request: Request, plan: Plan) -> float | None:
        return None

    def receive(self, request: Request, plan: Plan, sent: Transmission) -> Vector:
        scenario, size = request.scenario, request.parameters
        kept_count = count_kept_values(size, scenario.uplink.top_k_fraction)
        total = create_zeros(size, sent.exact)
        columns = (request.devices.tolist(), request.bits.tolist(), plan.weights.tolist())
        for device, bits, weight, update in zip(*columns, sent.updates, strict=True):
            if not weight:
                continue
            rng = create_rng(scenario.seed, "quantisation", request.channels.round, device)
            if kept_count == size:
                total += weight * quantize(update, bits, rng)
                continue
            # Only the unsent values are fed back. The quantizer is unbiased, and at few bits its
            # error exceeds its input, so feeding that back too would diverge.
            previous = sent.memory.get(device)
            residual = update + (0 if previous is None else convert_like(previous, update))
            indices = find_top_k(residual, kept_count)
            total[indices] += weight * quantize(residual[indices], bits, rng)
            residual[indices] = 0
            sent.memory[device] = residual
        return total

    def get_reception_inputs(self, request: Request, plan: Plan) -> tuple[Any, ...]:
        return "digital", request.bits, request.scenario.uplink.top_k_fraction

    def complete_plan(self, request: Request, plan: Plan) -> Plan:
        if self._has_custom_plan():
            min_power_w = self._compute_min_power_w(request)
            for index in np.flatnonzero(
                (plan.power_w < min_power_w * 0.999999) & (plan.weights > 0)
            ):
                raise InputError(
                    f"uplink.scheme: plan() gives device {request.devices[index]} "
                    f"{plan.power_w[index]:.3g} W; its grants need {min_power_w[index]:.3g} W"
                )
        return plan

    def describe_payload(self, scenario: Scenario, value_count: int) -> str:
        bits = count_payload_bits(value_count, scenario.uplink.bits, scenario.uplink.top_k_fraction)
        return f"{bits:,} bits from each device"

    def list_idealizations(self, scenario: Scenario) -> list[str]:
        hopping = "interference averaged over the grid, through the channels at the pilots"
        return ["perfect link adaptation"] + [hopping] * scenario.shares_spectrum

    def _has_custom_plan(self) -> bool:
        cls = type(self)
        return cls.plan is not DigitalUplink.plan or cls.grants is not DigitalUplink.grants

    def _compute_min_power_w(self, request: Request) -> Floats:
        """Return the least mean power (n,) at which the grants carry each payload."""
        grid, grants = request.grid, request.grants or self.grants(request)
        if (gain := grants.min_gain) is not None:
            rate = np.full(len(gain), grid.max_bits_per_symbol)
        else:
            gain = compute_mean_gains(request, grants.group)[grants.owners]
            rate = _compute_min_rates(request, grants, request.max_power_w[grants.owners] * gain)
        power_w = grid.compute_received_w(rate, grants.rb_count) / gain
        power_w = np.minimum(power_w, request.max_power_w[grants.owners])
        mean_w = grants.sum_by_device(power_w * grants.slots) / grants.sum_by_device(grants.slots)
        return np.minimum(mean_w, request.max_power_w)


class Ofdma(DigitalUplink):
    """All devices send at the same time, on separate resource blocks."""

    shares_band = True
    resource_model = "band"

    def allocate_grid(self, request: Request, bits: Floats, gain: Floats) -> Grants:
        fractions, equal = request.bandwidth_fraction, request.scenario.uplink.allocation == "equal"
        unset_mask = np.isnan(fractions)
        if not unset_mask.all():
            # Asynchronous rounds can join devices from several allocations.
            fractions = np.where(unset_mask, 1 / len(fractions), fractions)
            fractions = fractions / max(fractions.sum(), 1)
        policy = equal if unset_mask.all() else fractions
        if request.channels.in_time:
            return schedule_ofdma(request, bits, gain, policy)
        return allocate_ofdma(request.grid, bits, request.max_power_w * gain, policy)


class Tdma(DigitalUplink):
    """The devices send one after another, each on the whole band or its allocated fraction."""

    resource_model = "time"

    def allocate_grid(self, request: Request, bits: Floats, gain: Floats) -> Grants:
        widths = np.nan_to_num(request.bandwidth_fraction, nan=1) * request.grid.rbs
        rb_count = np.maximum(widths + 1e-9, 1).astype(np.int64)
        grants = allocate_tdma(request.grid, bits, request.max_power_w * gain, rb_count)
        return schedule_tdma(request, bits, grants) if request.channels.in_time else grants


def _count_bits(request: Request) -> Floats:
    top_k_fraction = request.scenario.uplink.top_k_fraction
    return count_payload_bits(request.parameters, request.bits, top_k_fraction).astype(float)


def _compute_min_rates(request: Request, grants: Grants, received_w: Floats) -> Floats:
    """Return the bits per symbol (P,) that fill the rectangles for the least radiated energy.

    A device's rate is uniform, unless `received_w` (P,) holds its wider rectangles below that.
    """
    grid, owners, bits = request.grid, grants.owners, _count_bits(request)
    symbols = grid.symbols_per_rb * grants.rb_count * grants.slots.astype(float)
    max_rate = grid.compute_bits_per_symbol(received_w, grants.rb_count)
    capacity = grants.sum_by_device(symbols * max_rate)
    for index in np.flatnonzero(capacity < bits * (1 - 1e-9)):
        raise InputError(
            f"uplink.scheme: grants() lets device {request.devices[index]} send "
            f"{capacity[index]:,.0f} bits; its payload has {bits[index]:,.0f}"
        )
    limited_mask = max_rate < (bits / grants.sum_by_device(symbols))[owners]
    other_bits = bits - grants.sum_by_device(symbols * max_rate * limited_mask)
    other_symbols = np.maximum(grants.sum_by_device(symbols * ~limited_mask), 1)
    other_rate = np.minimum((other_bits / other_symbols)[owners], max_rate)
    return np.where(limited_mask, max_rate, other_rate)
