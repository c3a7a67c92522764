"""From a forecast to the continuous problem, and from its solution back to the slot grid."""

import math
from dataclasses import replace

import numpy as np

from netsim.core.records import Floats
from netsim.core.units import db_to_linear
from netsim.errors import InputError
from netsim.federated.allocation import Allocation
from netsim.federated.forecast import Forecast
from netsim.federated.optimal.problem import ComputeProblem, LinkProblem, LinkSolution, Solution
from netsim.federated.optimal.solver import Solver
from netsim.link.aircomp import compute_target_mse
from netsim.link.allocation import allocate_ofdma
from netsim.link.compression import count_payload_bits
from netsim.link.uplink import Request

REPORT_RATES = (2, 3, 4, 5, 6, 8)  # bits per symbol that are tried for reports of several slots
DESCENT_STEPS = 20
MIN_RATE = 1e-6  # nats per symbol
# With training, an update's scale is known only from its report, after the power limit is set.
UNKNOWN_SCALE_MARGIN_DB = 3.0


class Formulation:
    """One round's problem, for the devices of `allocation`, in ascending order."""

    def __init__(self, allocation: Allocation, forecast: Forecast, cycle_factor: Floats) -> None:
        """`cycle_factor` (n,) scales the forecast's cycles, to plan for slower runs."""
        self.allocation, self.forecast = allocation, forecast
        self.device_ids = device_ids = np.asarray(allocation.devices)
        devices, count = forecast.devices, len(device_ids)
        self.idle_w = float(devices.meter.idle_w @ devices.meter.alive_mask)  # of all devices
        self.first_start_s = float(forecast.start_s.min())
        self.max_power_w = devices.power_limit_w[device_ids]
        channels = forecast.channels
        self.gain = channels.power_gain(channels.true(device_ids, channels.start_s)[0])
        fixed_ghz = np.nan if allocation.frequency_ghz is None else allocation.frequency_ghz
        compute = ComputeProblem(
            devices.profiles,
            devices.group[device_ids],
            replace(forecast.demand, cycles=forecast.demand.cycles * cycle_factor),
            forecast.start_s - self.first_start_s,
            devices.meter.idle_w[device_ids],
            np.broadcast_to(np.asarray(fixed_ghz, float), (count,)),
        )
        limit_dbm = np.nan if allocation.max_power_dbm is None else allocation.max_power_dbm
        self.free_power_mask = np.isnan(np.broadcast_to(np.asarray(limit_dbm, float), (count,)))
        self.is_radio_free = bool(self.free_power_mask.any())
        if self.is_radio_free and allocation.bandwidth_fraction is not None:
            raise InputError(
                "scheduling.allocator: the optimal allocators choose bandwidth and power together. "
                "Leave bandwidth_fraction unset, or also set max_power_dbm for every device."
            )
        is_digital = self.is_radio_free and forecast.uplink.resource_model != "analog"
        self.requests = [request for request, _ in forecast.uploads] if is_digital else []
        self.cell_indices = [np.searchsorted(device_ids, r.devices) for r in self.requests]
        self.report_s = 0.0  # of the time that the link problems count as upload
        self.solver = Solver(compute, [self._build_link(request) for request in self.requests])
        # What no decision changes, apart from the rounding of signaling to slots.
        self.overhead_s = self.first_start_s + forecast.tail_s - forecast.upload_s * is_digital
        self.overhead_s -= self.report_s

    def list_allocations(self, solution: Solution) -> list[Allocation]:
        """Return the ways to round `solution` to the slot grid. A forecast ranks them."""
        allocation = replace(self.allocation, frequency_ghz=solution.frequency_ghz)
        if not self.is_radio_free:
            return [allocation]
        if not self.requests:
            powers_w = [self._compute_analog_power_w(steers) for steers in (False, True)]
            powers_w += [
                np.maximum(powers_w[-1], floor_w) for floor_w in self._list_report_powers_w()
            ]
            return [self._set_power(allocation, power_w) for power_w in powers_w]
        power_w, wide_w, fractions = self.max_power_w.copy(), self.max_power_w.copy(), None
        if self.forecast.uplink.resource_model == "band":
            fractions = np.full(len(power_w), np.nan)
        for index, request, solver, link in zip(
            self.cell_indices, self.requests, self.solver.links, solution.links, strict=True
        ):
            problem, efficiency = solver.problem, self.forecast.devices.efficiency[request.devices]
            if fractions is None:
                rate = _round_turns(problem, link, solution.upload_s, request.grid.slot_s)
                power_w[index] = efficiency * problem.unit_w * np.expm1(rate) * (1 + 1e-9)
                continue
            density_w = efficiency * problem.unit_w * np.expm1(link.rate) * (1 + 1e-9)
            power_w[index] = density_w * np.maximum(link.width, 1)
            wide_w[index] = density_w * np.ceil(
                link.width
            )  # at the same rate on a whole block more
            fractions[index] = link.width / link.width.sum()
        if fractions is None:
            return [self._set_power(allocation, power_w)]
        return [
            self._set_power(replace(allocation, bandwidth_fraction=fraction), candidate_w)
            for candidate_w in (power_w, wide_w)
            for fraction in (fractions, None)
        ]

    def _build_link(self, request: Request) -> LinkProblem:
        grid, devices, ids = request.grid, self.forecast.devices, request.devices
        shares_band = self.forecast.uplink.resource_model == "band"
        channel_count = grid.rbs if shares_band else 1
        channel_rbs = grid.rbs // channel_count
        gain = self.gain[np.searchsorted(self.device_ids, ids)]
        top_k_fraction = request.scenario.uplink.top_k_fraction
        nats = math.log(2) * count_payload_bits(request.parameters, request.bits, top_k_fraction)
        size_s = nats * grid.slot_s / (grid.symbols_per_rb * channel_rbs)
        unit_w = grid.snr_gap * grid.noise_w / channel_count / gain
        max_rate = np.full(len(ids), grid.max_bits_per_symbol * math.log(2))
        report_bits, received_w = self.forecast.report_bits, request.max_power_w * gain
        control_grid = self.forecast.radio.control_grid
        report_slots = allocate_ofdma(control_grid, report_bits, received_w).end_slot
        if shares_band and report_slots > 1:  # reports share the band as the upload does
            size_s = size_s * (1 + math.log(2) * report_bits / nats)
            self.report_s, report_slots = max(self.report_s, report_slots * grid.slot_s), 0
        if not shares_band:  # a turn is whole slots, so a higher rate would not shorten it
            slots = grid.count_slots(nats / math.log(2), received_w, grid.rbs)
            max_rate = size_s / (slots * grid.slot_s)
        efficiency = devices.efficiency[ids]
        return LinkProblem(
            size_s=size_s,
            unit_w=unit_w / efficiency,
            circuit_w=np.maximum(devices.circuit_w[ids] - devices.meter.idle_w[ids], 0),
            max_w=request.max_power_w / efficiency,
            min_rate=np.full(len(ids), MIN_RATE),
            max_rate=max_rate,
            signaling_s=(1 + report_slots) * grid.slot_s,
            channel_count=float(channel_count),
            time_shared=len(ids) >= channel_count,
        )

    def _compute_analog_power_w(self, steers: bool) -> Floats:
        """Return the least power limits at which the optimal beam meets the error target.

        That beam minimizes the highest power. With `steers`, the limits lead the design to a
        nearby beam of less total power.
        """
        forecast, scenario = self.forecast, self.forecast.radio.scenario
        power_w = self.max_power_w.copy()
        if not forecast.channels_known or forecast.channels.in_time:
            return power_w  # the need is unknown, and back-off still lowers the upload's power
        margin = db_to_linear(UNKNOWN_SCALE_MARGIN_DB if scenario.training.enabled else 1e-6)
        for request, plan in forecast.uploads:
            if plan.mse_designed:  # if it exceeds the target, only the weakest need their limit
                target = max(compute_target_mse(request, plan.weights), plan.mse_designed)
                index = np.searchsorted(self.device_ids, request.devices)
                needed_w = plan.power_w * plan.mse_designed / target
                if steers and plan.transceiver and needed_w.any():
                    h = request.channels.true(request.devices, request.pilot_s)[0, 0]
                    cost = 1 / forecast.devices.efficiency[request.devices]
                    beam = plan.transceiver.beam[0]
                    needed_w = _lower_total_power(h, beam, needed_w, power_w[index], cost)
                power_w[index] = np.where(needed_w > 0, needed_w * margin, power_w[index])
        return power_w

    def _list_report_powers_w(self) -> list[Floats]:
        """Return power limits (n,) that speed up the reports, if these can take several slots."""
        grid, cells = self.forecast.radio.control_grid, self.forecast.channels.cell[self.device_ids]
        width = grid.rbs / np.bincount(cells)[cells]
        if (self.forecast.report_bits <= grid.symbols_per_rb * np.floor(width)).all():
            return []
        rates = np.minimum(REPORT_RATES, grid.max_bits_per_symbol)
        return [grid.compute_received_w(rate, np.maximum(width, 1)) / self.gain for rate in rates]

    def _set_power(self, allocation: Allocation, power_w: Floats) -> Allocation:
        power_w = np.clip(power_w, self._compute_min_power_w(), self.max_power_w)
        power_w = np.where(self.free_power_mask, power_w, self.max_power_w)
        return replace(allocation, max_power_dbm=10 * np.log10(power_w) + 30)

    def _compute_min_power_w(self) -> Floats:
        """Return the limits (n,) below which signaling suffers: one bit per symbol in a report.

        Pilots must also keep the estimate's error 10 dB under the error target.
        """
        radio, gain = self.forecast.radio, self.gain
        scenario, grid = radio.scenario, radio.control_grid
        power_w = grid.compute_received_w(np.ones(1), np.ones(1)) / gain
        if scenario.channel.csi == "estimated" and not self.requests:
            symbols = radio.band_rbs.min() * radio.pilot_grid.symbols_per_rb
            target = db_to_linear(scenario.uplink.mse_target_db - 10)
            power_w = np.maximum(power_w, radio.pilot_grid.noise_w / (symbols * gain * target))
        return power_w


def _lower_total_power(
    h: np.ndarray, beam: np.ndarray, power_w: Floats, limit_w: Floats, cost: Floats
) -> Floats:
    """Descend from `beam` (N,), and return powers (n,) of equal error and lower Σ cost × power."""
    beam = beam / np.linalg.norm(beam)
    received_w, step = power_w * np.abs(h.conj() @ beam) ** 2, 0.5
    for _ in range(DESCENT_STEPS):
        direction = (cost * power_w / (h @ beam.conj())) @ h / (cost @ power_w)
        trial = beam + step * (direction - beam)
        trial /= np.linalg.norm(trial)
        trial_w = received_w / np.abs(h.conj() @ trial) ** 2
        if cost @ trial_w < cost @ power_w and (trial_w <= limit_w).all():
            beam, power_w = trial, trial_w
        else:
            step /= 2
    return power_w


def _round_turns(problem: LinkProblem, link: LinkSolution, end_s: float, slot_s: float) -> Floats:
    """Return the rates (n,) that make each TDMA turn whole slots, within `end_s` in all."""
    exact = problem.size_s / link.rate / slot_s
    slots = np.maximum(np.floor(exact + 1e-6), 1)
    spare_count = int(min(np.rint(exact.sum()), end_s / slot_s + 1e-3) - slots.sum())
    slots[np.argsort(slots - exact, kind="stable")[: max(spare_count, 0)]] += 1
    return problem.size_s / (slots * slot_s)
