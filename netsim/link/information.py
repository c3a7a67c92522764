"""What an analog upload reveals to the best receiver over all of the server's antennas."""

import numpy as np

from netsim.core.records import Floats
from netsim.link.blocks import get_true_csi
from netsim.link.uplink import Plan, Request


def compute_analog_information(request: Request, plan: Plan, noise_std: Floats) -> Floats:
    """Return the Fisher information (n,) about one value of each update, in its best block.

    The antennas receive Σ g_k x_k + n for complex pairs of values x_k, of which each value holds
    privacy noise of `noise_std` (n,). With R the covariance of all noise, the result is
    2 g_kᴴ R⁻¹ g_k. The designed beam is one receiver among many, and gives no bound.
    """
    link = plan.transceiver
    scale = np.sqrt(2 * link.blocks.noise_w) * np.where(request.std > 0, request.std, np.inf)
    gains = get_true_csi(request, plan, link.blocks) * (link.transmit / scale)[:, :, None]
    columns = gains.transpose(0, 2, 1)  # (B, N, n), in units of the receiver's noise
    information = 2 * _compute_quadratic_form(columns, 1, 2 * noise_std**2)
    if request.parameters % 2:  # the last symbol has privacy noise in its real part only
        real_columns = np.concatenate([columns.real, columns.imag], axis=1)
        unpaired = _compute_quadratic_form(real_columns, 0.5, noise_std**2)
        information = np.maximum(information, unpaired)
    return information


def _compute_quadratic_form(
    columns: np.ndarray, receiver_variance: float, variances: Floats
) -> Floats:
    """Return the largest g_kᴴ R⁻¹ g_k (n,) over the blocks of `columns` (B, N, n)."""
    covariance = (columns * variances) @ columns.conj().mT
    covariance += receiver_variance * np.eye(columns.shape[1])
    whitened = np.linalg.solve(covariance, columns)
    return np.sum(columns.conj() * whitened, axis=1).real.max(axis=0)
