"""Receive combining: whitening against interference, and the gains of the digital links."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netsim.core.records import Floats
from netsim.link.uplink import Request


def whiten_channels(h: NDArray[np.complex128], covariance: NDArray | None) -> NDArray:
    """Return L⁻¹h (..., n, N), where `covariance` (..., N, N) is LLᴴ. Its noise is then white."""
    if covariance is None:
        return h
    return h @ np.linalg.inv(np.linalg.cholesky(covariance)).mT


def unwhiten_beams(beams: NDArray[np.complex128], covariance: NDArray | None) -> NDArray:
    """Return L⁻ᴴm (..., N), which has the response to h that m has to `whiten_channels(h)`."""
    if covariance is None:
        return beams
    return np.linalg.solve(np.linalg.cholesky(covariance, upper=True), beams[..., None])[..., 0]


def get_whitened_channels(request: Request, indices: NDArray, time_s: ArrayLike) -> NDArray:
    """Return the true channels (T, F, n, N) of `request.devices[indices]`, in white noise."""
    h = request.channels.true(request.devices[indices], time_s)
    return whiten_channels(h, request.covariance)


def compute_leakage(request: Request, indices: NDArray) -> Floats:
    """Return (F, n) the power, over the noise, that passes a null placed on a device's estimate."""
    variance = request.channels.compute_error_variance(request.devices[indices])
    return variance * request.max_power_w[indices] / request.grid.noise_w


def compute_gains(
    request: Request, indices: NDArray, time_s: ArrayLike, nulls_others: bool = False
) -> Floats:
    """Return the gains (T, F, n) of `request.devices[indices]`: SINR × noise / transmit power.

    With `nulls_others`, these devices send at once, and zero forcing separates them.
    """
    h = get_whitened_channels(request, indices, time_s)
    if not nulls_others or len(indices) == 1:
        return np.sum(np.abs(h) ** 2, axis=-1)
    # Σ|u|²/s² is the diagonal of (HHᴴ)⁻¹, and stays finite for dependent channels.
    left, singular, _ = np.linalg.svd(h, full_matrices=False)
    enhancement = np.sum(np.abs(left) ** 2 / np.maximum(singular[..., None, :], 1e-100) ** 2, -1)
    leakage = compute_leakage(request, indices)
    return 1 / (enhancement * (1 + leakage.sum(axis=1, keepdims=True) - leakage))


def compute_mean_gains(request: Request, group: NDArray | None = None) -> Floats:
    """Return the gains (n,) at the pilots, averaged over the band. `group` is `Grants.group`."""
    band_weights = request.radio.band_rbs
    if group is None:
        gain = compute_gains(request, np.arange(len(request.devices)), request.pilot_s)[0]
    else:
        gain = np.empty((len(band_weights), len(group)))
        for indices in split_groups(group):
            gain[:, indices] = compute_gains(request, indices, request.pilot_s, True)[0]
    return band_weights @ gain / band_weights.sum()


def split_groups(group: NDArray) -> list[NDArray[np.intp]]:
    """Return the ascending indices of each distinct value of `group` (n,), by that value."""
    order = np.argsort(group, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(group[order])) + 1)
