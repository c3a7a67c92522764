"""The choice of a reflecting surface's phases: built in, or by a plug-in."""

from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netsim.config import Scenario
from netsim.config.radio import UplinkConfig
from netsim.core.plugins import is_plugin
from netsim.core.records import Floats, Mask
from netsim.core.registry import Component
from netsim.core.rng import create_rng
from netsim.errors import InputError
from netsim.link.aircomp import compute_channel_scale
from netsim.link.beams import estimate_step_s, validate_delay
from netsim.link.blocks import lay_out_blocks
from netsim.link.uplink import BeamDesigner, Design, Request

KEY = "ris.design"
# An iteration over B blocks takes a + b·B·K·L seconds: round figures for one core.
ITERATION_COEFFICIENTS_S = (5e-6, 1e-8)

type Complexes = NDArray[np.complex128]


@dataclass(frozen=True)
class SurfaceSetting:
    reflection: Complexes  # (L,) θ
    beam: Complexes | None = None  # (N,) if the design fixes it too
    delay_s: float = 0.0
    iterations: int = 1
    value: float = np.nan  # the mean ‖m‖² over the bands


class RandomPhases:
    """Keeps the round's random phases, and so needs no channel estimate."""

    uses_csi = False

    def __init__(self, config: UplinkConfig) -> None:
        pass


class OptimizedPhases:
    """Minimizes the error of zero forcing over the phases and the beams."""

    STATE = ()

    def __init__(self, config: UplinkConfig) -> None:
        self.config = config

    def __call__(
        self, direct: Complexes, to_server: Complexes, to_surface: Complexes, **options: Any
    ) -> SurfaceSetting:
        from netsim.beamforming import solve_surface

        config, (a, b) = self.config, ITERATION_COEFFICIENTS_S
        design = solve_surface(
            direct, to_server, to_surface, gap=config.gap, max_nodes=config.max_nodes, **options
        )
        counts = np.array([design.iterations, design.nodes])
        steps_s = np.array([a + b * to_surface.size, estimate_step_s("bnb", *direct.shape[1:])])
        if config.design_step_s is not None:
            steps_s[:] = config.design_step_s
        delay_s = config.design_fixed_s + float(counts @ steps_s)
        return SurfaceSetting(design.reflection, None, delay_s, design.iterations, design.value)


@dataclass(frozen=True)
class FixedBeamformer:
    """The beam of a plug-in's joint design, in every block."""

    beam: Complexes
    fallback: BeamDesigner

    def design(
        self,
        effective: Complexes,
        sending: Mask,
        seed: int,
        budget_s: float,
        targets: Floats | None = None,
    ) -> tuple[Complexes, list[Design]]:
        return np.tile(self.beam, (len(effective), 1)), []

    def select(
        self, effective: Complexes, max_value: float, budget_s: float
    ) -> tuple[Mask, Design]:
        return self.fallback.select(effective, max_value, budget_s)


@dataclass(frozen=True)
class SurfaceController:
    component: Component

    @classmethod
    def from_scenario(cls, scenario: Scenario) -> SurfaceController | None:
        config = scenario.ris
        options = config.options if is_plugin(config.design) else {"config": scenario.uplink}
        return cls(Component(KEY, config.design, options)) if config.elements else None

    @property
    def uses_csi(self) -> bool:
        return self.component.get_attribute("uses_csi") is not False

    def configure(self, request: Request) -> tuple[Request, Design | None]:
        """Return the request through the surface, and the row of the design if there was one."""
        setting, row = SurfaceSetting(_draw_random_phases(request)), None
        if self.uses_csi and request.std.any():
            setting = self._design(request, setting.reflection)
            row = Design(
                block=0,
                method=f"ris:{PurePath(self.component.name).name}",
                devices=len(request.devices),
                value=setting.value,
                lower_bound=np.nan,
                certified=False,
                nodes=setting.iterations,
                hit_limit=False,
                delay_s=setting.delay_s,
            )
        if setting.beam is not None:
            request = replace(request, beamformer=FixedBeamformer(setting.beam, request.beamformer))
        channels = replace(request.channels, reflection=setting.reflection)
        return replace(request, channels=channels), row

    def _design(self, request: Request, initial_reflection: Complexes) -> SurfaceSetting:
        channels, sending_mask = request.channels, request.std > 0
        scenario, device_ids = request.scenario, request.devices[sending_mask]
        assert channels.propagation.surface
        bands = slice(lay_out_blocks(request).band_count)
        scale = compute_channel_scale(request, request.weights)[sending_mask, None]
        direct = scale * channels.estimate(device_ids, request.pilot_s)[0, bands]
        to_surface = scale * channels.estimate_surface_links(device_ids, request.pilot_s)[bands]
        to_server = channels.propagation.surface.to_server[bands].copy()
        options = {"phase_bits": scenario.ris.phase_bits, "initial_reflection": initial_reflection}
        result = self.component(direct, to_server, to_surface, **options)
        if isinstance(result, SurfaceSetting):
            return result
        with self.component.wrap_errors():
            parts = result if isinstance(result, tuple) else (result, None)
            reflection, beam = (None if x is None else np.array(x, np.complex128) for x in parts)
        self._validate_reflection(reflection, scenario)
        assert reflection is not None
        delay_s = validate_delay(self.component)
        if delay_s is None:
            step_s = scenario.uplink.design_step_s
            step_s = estimate_step_s("sdr", *to_surface.shape[1:]) if step_s is None else step_s
            delay_s = scenario.uplink.design_fixed_s + step_s
        if beam is not None:
            h = direct + (to_surface * reflection) @ to_server.mT
            if beam.shape != h.shape[2:] or not (
                np.isfinite(beam).all() and (h @ beam.conj()).all()
            ):
                raise InputError(
                    f"{KEY}: {self.component.name} returned a beam of shape {beam.shape}; expected "
                    f"{h.shape[2:]}, finite, and orthogonal to no channel"
                )
        return SurfaceSetting(reflection, beam, delay_s)

    def _validate_reflection(self, reflection: Complexes | None, scenario: Scenario) -> None:
        config, source = scenario.ris, f"{KEY}: {self.component.name} returned"
        if reflection is None or reflection.shape != (config.elements,):
            shape = () if reflection is None else reflection.shape
            raise InputError(
                f"{source} coefficients of shape {shape}; expected ({config.elements},)"
            )
        if not (np.abs(reflection) <= 1 + 1e-6).all():
            raise InputError(
                f"{source} a coefficient of magnitude {np.abs(reflection).max():g}; expected <= 1"
            )
        if config.phase_bits:
            step = 2 * np.pi / 2**config.phase_bits
            nearest = np.exp(1j * step * np.rint(np.angle(reflection) / step))
            if (np.abs(reflection - nearest * (reflection != 0)) > 1e-6).any():
                raise InputError(
                    f"{source} a coefficient that is neither 0 nor one of the phases of "
                    f"ris.phase_bits = {config.phase_bits}"
                )


def _draw_random_phases(request: Request) -> Complexes:
    config = request.scenario.ris
    rng = create_rng(request.scenario.seed, "surface phases", request.channels.round)
    cycles = rng.random(config.elements)
    if config.phase_bits:
        cycles = np.floor(cycles * 2**config.phase_bits) / 2**config.phase_bits
    return np.exp(2j * np.pi * cycles)
