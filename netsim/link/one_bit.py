"""One-bit AirComp: a majority vote on the sign of each value (Zhu, Du, Gündüz and Huang)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from array_api_compat import array_namespace

from netsim.config import Scenario
from netsim.core.rng import create_rng
from netsim.core.vectors import Vector, create_zeros, sample_normal
from netsim.link import aircomp
from netsim.link.schemes import Uplink
from netsim.link.uplink import Plan, Request, Transmission


class OneBitAirComp(Uplink):
    """Each device sends its signs as 4-QAM symbols, with AirComp's beam and power control.

    Every device has one vote. The server returns `uplink.vote_step` times the sign of the sum.
    """

    resource_model = None
    is_linear = False

    def plan(self, request: Request) -> Plan:
        return replace(aircomp.plan_upload(_build_vote_request(request)), mse_designed=None)

    def complete_plan(self, request: Request, plan: Plan) -> Plan:
        return replace(aircomp.complete_plan(_build_vote_request(request), plan), mse_designed=None)

    def predict(self, request: Request, plan: Plan) -> None:
        return None

    def receive(self, request: Request, plan: Plan, sent: Transmission) -> Vector:
        votes, vote_sum = _Votes(request, sent), create_zeros(request.parameters, sent.exact)
        for weight, signs in zip(plan.weights.tolist(), votes, strict=True):
            vote_sum += weight * signs
        sent_votes = replace(sent, updates=votes, exact=vote_sum)
        received = aircomp.receive_sum(_build_vote_request(request), plan, sent_votes)
        return request.scenario.uplink.vote_step * array_namespace(received).sign(received)

    def list_idealizations(self, scenario: Scenario) -> list[str]:
        return Uplink().list_idealizations(scenario)


def _build_vote_request(request: Request) -> Request:
    """Return `request` for symbols of ±1 with equal weights."""
    ones = np.ones(len(request.devices))
    return replace(request, weights=ones / len(ones), mean=0 * ones, std=ones)


@dataclass(frozen=True)
class _Votes:
    """The signs of each update, computed as often as needed."""

    request: Request
    sent: Transmission

    def __iter__(self) -> Iterator[Vector]:
        seed, round_number = self.request.scenario.seed, self.request.channels.round
        for device, update in zip(self.request.devices.tolist(), self.sent.updates, strict=True):
            xp = array_namespace(update)
            signs = xp.sign(update)
            # 4-QAM has no zero, and a fixed sign would move the parameters that have no gradient.
            if zero_count := int(xp.count_nonzero(zero_mask := signs == 0)):
                rng = create_rng(seed, "vote", round_number, device)
                signs[zero_mask] = xp.sign(sample_normal(rng, zero_count, update))
            yield signs
