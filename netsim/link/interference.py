"""What an AirComp server receives from the devices of other cells that share its band."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from netsim.core.records import DeviceIds, Floats
from netsim.errors import InputError
from netsim.link.blocks import get_estimated_csi, get_true_csi
from netsim.link.uplink import Plan, Request

# Relative to the trace. Below it, rounding would leave a covariance indefinite.
DIAGONAL_LOADING = 1e-13


@dataclass(frozen=True)
class Interferers:
    """The M devices of all cells' uploads, cell by cell, and what they send in B blocks."""

    devices: DeviceIds  # (M,)
    mean: Floats  # (M,) μ and
    std: Floats  # (M,) ν of each update
    transmit: NDArray[np.complex128]  # (B, M) b

    @classmethod
    def from_plans(cls, requests: Sequence[Request], plans: Sequence[Plan]) -> Self:
        """Raise InputError unless all plans have a transceiver, on the same symbols."""
        links = [plan.transceiver for plan in plans]
        layouts = {
            link and (link.blocks.symbols, link.blocks.rb_count, link.blocks.end_slot)
            for link in links
        }
        is_shared = all(request.grants is None or request.grants.shared for request in requests)
        if None in layouts or len(layouts) > 1 or not is_shared:
            raise InputError(
                "uplink.shared_spectrum: uplink.scheme must be digital, or give every cell the "
                "same shared grant"
            )
        devices, mean, std = (
            np.concatenate([getattr(request, name) for request in requests])
            for name in ("devices", "mean", "std")
        )
        return cls(devices, mean, std, np.hstack([link.transmit for link in links]))


def get_cross_csi(
    request: Request, plan: Plan, devices: DeviceIds, estimated: bool
) -> NDArray[np.complex128]:
    """Return the channels (B, M, N) from `devices` to the request's cell: 0 for its own devices."""
    blocks, cell, cross = plan.transceiver.blocks, request.cell, replace(request, devices=devices)
    if estimated:
        h = get_estimated_csi(cross, blocks, cell)[blocks.design_index]
    else:
        h = get_true_csi(cross, plan, blocks, cell)
    return h * (request.channels.cell[devices] != cell)[:, None]


def compute_cross_amplitudes(
    request: Request, plan: Plan, estimated: bool = False
) -> NDArray[np.complex128] | None:
    """Return the factor (B, M) on each normalized update of `plan.interferers`, if it has any."""
    if (interferers := plan.interferers) is None:
        return None
    h = get_cross_csi(request, plan, interferers.devices, estimated)
    return replace(plan.transceiver, transmit=interferers.transmit).compute_amplitudes(h)


def compute_covariance(signals: NDArray[np.complex128], noise_w: float) -> NDArray[np.complex128]:
    """Return I + Σ vvᴴ / `noise_w` (..., N, N) for the independent `signals` v (..., M, N)."""
    covariance = signals.mT @ signals.conj() / noise_w
    loading = 1 + DIAGONAL_LOADING * np.einsum("...ii", covariance).real
    return covariance + loading[..., None, None] * np.eye(signals.shape[-1])
