"""Setting a reflecting surface for the upload: its pilots, its design, and pilots through it."""

import math
from dataclasses import dataclass, replace

import numpy as np

from netsim.config.radio import SUBCARRIERS_PER_RB
from netsim.link.surface_design import SurfaceController
from netsim.link.uplink import Grants, Request
from netsim.simulation.context import Process, RoundContext
from netsim.simulation.phases.design import DesignPhase
from netsim.simulation.phases.signaling import SignalingPhase


@dataclass
class SurfacePhase:
    context: RoundContext
    controller: SurfaceController | None  # None without a surface
    signaling: SignalingPhase
    design: DesignPhase

    def configure(self, requests: list[Request]) -> Process[list[Request]]:
        """Return the request of the only cell, with the channels that the chosen phases give."""
        context, controller = self.context, self.controller
        if controller is None or not requests:
            return requests
        (request,) = requests
        if controller.uses_csi:
            request = replace(request, pilot_s=context.now_s)
            yield from context.measure("control", self._send_element_pilots(request))
        with self.design.timer.measure("design"):
            request, design = controller.configure(request)
        if design:
            self.design.record_designs(request.cell, [design])
            yield from context.measure("design", self.design.wait_for_designs([[design]]))
        pilot_s, channels = context.now_s, request.channels
        if design and request.scenario.channel.csi == "estimated" and not channels.in_time:
            # The phases were designed for the round's draw, which has evolved since.
            channels = replace(channels, age_s=pilot_s - request.pilot_s)
        yield from context.measure("control", self.signaling.send_pilots(request.devices))
        return [replace(request, channels=channels, pilot_s=pilot_s, time_s=context.now_s)]

    def _send_element_pilots(self, request: Request) -> Process[None]:
        """The surface shows L patterns, one a symbol. A symbol holds 12 orthogonal sequences."""
        slots = math.ceil(request.scenario.ris.elements / request.grid.data_symbols)
        turn = np.arange(len(request.devices)) // SUBCARRIERS_PER_RB
        ones = np.ones_like(turn)
        grants = Grants(turn * slots, ones * slots, ones - 1, ones)
        yield from self.signaling.send_uplink(request.devices, grants)
