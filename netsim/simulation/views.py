"""Builds the scheduler's view from the components."""

from typing import Any

import numpy as np

from netsim.core.records import DeviceIds
from netsim.core.rng import create_rng
from netsim.federated.forecast import Predictor
from netsim.federated.view import View
from netsim.simulation.components import Components
from netsim.simulation.context import RoundContext

# Purposes of the views' random streams.
SELECT, ADMIT = "select", "admit"


def build_view(
    parts: Components,
    context: RoundContext,
    purpose: str,
    candidates: DeviceIds,
    predictor: Predictor,
    copy: bool,
) -> View:
    """With `copy`, the arrays stay as they are in later rounds, so users' code may keep them."""
    state, devices, config = parts.scheduler_state, parts.devices, parts.scenario.scheduling
    defaults, count = devices.default_settings, config.devices_per_round
    if purpose == SELECT:
        count = max(count - int(np.count_nonzero(devices.busy_mask)), 0)
    arrays = {
        "candidates": candidates,
        "channels": state.channels,
        "gain": state.gain,
        "bits_per_symbol": state.bits_per_symbol,
        "channel_age_s": context.now_s - state.pilot_time_s,
        "cell": devices.cell,
        "position_m": context.channels.motion.position_m,
        "gain_db": context.channels.gain_db,
        "battery_j": devices.meter.level_j,
        "energy_j": devices.meter.total_j,
        "samples": devices.sample_counts,
        "update_norm": state.update_norm,
        "staleness": state.staleness,
        "loss": state.loss,
        "participations": state.participations,
        "last_selected": state.last_selected,
        "min_frequency_ghz": devices.frequency_range_ghz[:, 0],
        "max_frequency_ghz": devices.frequency_range_ghz[:, 1],
        **{key: defaults[key] for key in ("max_power_dbm", "frequency_ghz", "local_steps", "bits")},
    }
    frozen: dict[str, Any] = {
        k: array.copy() if copy else array.view() for k, array in arrays.items()
    }
    for array in frozen.values():
        array.flags.writeable = False
    return View(
        round=context.number,
        time_s=context.now_s,
        count=count,
        rng=create_rng(parts.scenario.seed, purpose, context.number),
        accuracy=parts.progress.accuracy,
        test_loss=parts.progress.test_loss,
        deadline_s=config.deadline_s,
        round_deadline_s=config.round_deadline_s,
        payload_values=parts.sizes.payload_values,
        predictor=predictor,
        **frozen,
    )
