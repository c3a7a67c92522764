"""The uplink protocol, whose defaults are AirComp's, and the ideal uplink."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netsim.config import Scenario
from netsim.core.records import Floats
from netsim.core.vectors import Vector
from netsim.link import aircomp, coordination
from netsim.link.blocks import lay_out_blocks
from netsim.link.information import compute_analog_information
from netsim.link.uplink import Grants, Plan, Request, Transmission


class Uplink:
    """The base class of all uplink schemes. A method that is not overridden is AirComp's.

    Attributes
    ----------
    allocation_fields : tuple of str
        Which of `Allocation.bits` and `Allocation.bandwidth_fraction` the scheme applies.
    """

    allocation_fields: tuple[str, ...] = ()
    shares_band = False  # whether a cell's bandwidth fractions must add up to at most 1
    # For the optimal allocators: "analog" has a fixed airtime, and the digital schemes divide the
    # "band" or the "time". None rejects them.
    resource_model: str | None = "analog"
    designs_beams = True
    decodes_updates = False  # whether `receive` can deliver any subset of the senders, at no cost
    is_linear = True  # whether `receive` estimates the weighted sum

    def grants(self, request: Request) -> Grants:
        """Return who sends when and where. Called first, to see who has the energy and time."""
        blocks = lay_out_blocks(request)
        return Grants.one_for_all(len(request.devices), blocks.end_slot, blocks.rb_count)

    def plan(self, request: Request) -> Plan:
        """Return each device's weight and radiated power."""
        return aircomp.plan_upload(request)

    def plan_cells(self, requests: Sequence[Request]) -> list[Plan]:
        """Return one plan for each cell's request. Override it to coordinate the cells."""
        config = requests[0].scenario.uplink
        if not (config.shared_spectrum and self.designs_beams and len(requests) > 1):
            return [self.plan(request) for request in requests]
        return coordination.plan_analog_cells(
            requests,
            lambda request: self.complete_plan(request, self.plan(request)),
            backs_off=config.power_control == "back-off" and type(self).plan is Uplink.plan,
        )

    def anticipate_interference(
        self, requests: Sequence[Request], create_grants: Callable[[Request], Grants]
    ) -> list[Request]:
        """Return the requests of cells that share the band, with the covariance for `grants`."""
        return list(requests)

    def predict(self, request: Request, plan: Plan) -> float | None:
        """Return the mean squared error of one parameter, or None if it is unknown."""
        return aircomp.predict_mse(request, plan)

    def receive(self, request: Request, plan: Plan, sent: Transmission) -> Vector:
        """Return the server's estimate of `sent.exact`. Not called without training."""
        return aircomp.receive_sum(request, plan, sent)

    def get_reception_inputs(self, request: Request, plan: Plan) -> tuple[Any, ...]:
        """Return what `receive` depends on, as plain data, so that training can be reused.

        The seed, round, cell, devices, weights and updates are identified separately.
        """
        return aircomp.get_reception_inputs(request, plan)

    def declares_reception_inputs(self) -> bool:
        """Return whether a built-in class defines both `receive` and `get_reception_inputs`."""
        owner = next(cls for cls in type(self).__mro__ if "receive" in vars(cls))
        method = vars(owner).get("get_reception_inputs")
        is_builtin = owner.__module__.startswith("netsim.") and "receive" not in vars(self)
        return is_builtin and method is type(self).get_reception_inputs

    def complete_plan(self, request: Request, plan: Plan) -> Plan:
        """Make a plan from an overridden `plan` physical, so that its powers have their effect."""
        inherits_receive = type(self).receive is Uplink.receive
        if inherits_receive or plan.transceiver or (request.grants and request.grants.shared):
            return aircomp.complete_plan(request, plan)
        return plan

    def credits_channel_noise(self, scenario: Scenario) -> bool:
        """Return whether the server receives nothing of the updates but AirComp's noisy sum."""
        # On a shared band, the other cells' servers receive the signal too.
        return type(self).receive is Uplink.receive and not scenario.uplink.shared_spectrum

    def compute_information(self, request: Request, plan: Plan, noise_std: Floats) -> Floats:
        """Return the Fisher information (n,) that the server gains about one value of each update.

        `noise_std` (n,) is the privacy noise that each device has added. Unless the sum is
        analog, the server is assumed to receive each update exactly.
        """
        is_shared = plan.transceiver and request.grants and request.grants.shared
        if is_shared and self.credits_channel_noise(request.scenario):
            return compute_analog_information(request, plan, noise_std)
        return noise_std**-2.0

    def describe_payload(self, scenario: Scenario, value_count: int) -> str:
        """Return the size of an upload, for `netsim check`."""
        return f"{math.ceil(value_count / 2):,} symbols, shared by all"

    def list_idealizations(self, scenario: Scenario) -> list[str]:
        """Return what the scheme leaves out of a real system, for run.json."""
        config = scenario.uplink
        applies = {
            "perfect channel knowledge": scenario.channel.csi == "perfect",
            "perfect phase alignment": not scenario.channel.phase_error_deg,
            "perfect timing and frequency alignment": True,
            "a limit on mean transmit power, not on its peaks": True,
            "transmit coefficients that the cells exchange without delay": (
                scenario.shares_spectrum
            ),
            "device selection or cell coordination on the estimates of later blocks": (
                scenario.channel.pilots_each_block
                and (config.select_by_mse or config.select_most_devices or scenario.shares_spectrum)
            ),
            "a plug-in's receive(), which need not apply the channel": (
                type(self).receive is not Uplink.receive
            ),
        }
        return [text for text in applies if applies[text]]


class AirComp(Uplink):
    """Analog over-the-air aggregation, with the scenario's beamformer and power control."""


class IdealUplink(Uplink):
    """The exact sum, in no time and for no energy."""

    decodes_updates = True
    designs_beams = False

    def grants(self, request: Request) -> Grants:
        return Grants.one_for_all(len(request.devices), 0, request.grid.rbs)

    def plan(self, request: Request) -> Plan:
        return Plan(request.weights, np.zeros(len(request.devices)), feedback_values=0)

    def predict(self, request: Request, plan: Plan) -> float:
        return 0.0

    def receive(self, request: Request, plan: Plan, sent: Transmission) -> Vector:
        return sent.exact

    def get_reception_inputs(self, request: Request, plan: Plan) -> tuple[Any, ...]:
        return ("ideal",)

    def complete_plan(self, request: Request, plan: Plan) -> Plan:
        return plan

    def compute_information(self, request: Request, plan: Plan, noise_std: Floats) -> Floats:
        if type(self).receive is not IdealUplink.receive:  # it can read each update
            return noise_std**-2.0
        return plan.weights**2 / np.sum((plan.weights * noise_std) ** 2)

    def describe_payload(self, scenario: Scenario, value_count: int) -> str:
        return f"{value_count:,} values, without airtime"

    def list_idealizations(self, scenario: Scenario) -> list[str]:
        return ["an uplink without error, time or energy"]
