"""The contents of run.json, and their summary for the terminal."""

import math
import platform
from functools import cache
from importlib.metadata import version
from typing import Any

from netsim.config import Scenario
from netsim.config.inert import find_inert_keys, format_inert_keys
from netsim.core.registry import get_builtin
from netsim.link.schemes import Uplink
from netsim.simulation.components import Components
from netsim.simulation.progress import RUN_INFO_KEYS
from netsim.storage.schemas import FORMAT_VERSION
from netsim.version import VERSION

LIBRARIES = ("numpy", "scipy", "numba", "torch", "norse", "cvxpy", "simpy", "pyarrow")
END_REASONS = {
    "rounds": "all rounds are done",
    "accuracy": "stop.accuracy was reached",
    "time": "stop.time_s was reached",
    "energy": "stop.energy_j was spent",
    "batteries": "the last battery is empty",
    "paths": "the last device has reached the end of its path",
    "unreachable": "no device with data is in coverage, or ever will be",
    "diverged": "the sum was not finite, so the previous model was kept",
}


def list_idealizations(scenario: Scenario, uplink: Uplink) -> list[str]:
    """Return what this run leaves out of a real system."""
    channel, has_cells = scenario.channel, len(scenario.sites) > 1
    groups = [config for _, _, config in scenario.devices.list_groups()]
    is_static = not scenario.devices.positions_file and not any(g.speed_mps for g in groups)
    is_private = scenario.privacy.clip_norm is not None
    channel_model = get_builtin("channel.model", channel.model)
    applies = {
        "no training: every update has unit variance": not scenario.training.enabled,
        **dict.fromkeys(uplink.list_idealizations(scenario), True),
        **dict.fromkeys(getattr(channel_model, "IDEALIZATIONS", ()), True),
        "one fading draw for all of a round's probes, slots and resource blocks": (
            channel.fading == "round"
        ),
        "scattering that never changes": (
            channel.fading == "frozen" or (channel.fading == "block" and is_static)
        ),
        "slowdowns known in advance to the clock": any(
            group.slowdown and group.frequency_ghz == "deadline" for group in groups
        ),
        "privacy: public sample counts, and transmit energy charged at its bound": is_private,
        "privacy: BatchNorm statistics from test inputs, which stand for public data": is_private,
        "attackers that train and report their moments and buffers honestly": any(
            group.attack for group in groups
        ),
        "an error-free broadcast and control link": True,
        "scheduling, aggregation and evaluation without delay": True,
        "no interference between cells": has_cells and not scenario.shares_spectrum,
        "a lossless far-field surface, which reflects only the upload": scenario.ris.elements,
        "an instant link to the surface, whose channel the server knows": scenario.ris.elements,
        "an instant, free backhaul": has_cells and not scenario.backhaul.links,
        "empty batteries and departures known to the server at once": any(
            group.battery_j or group.mean_online_s for group in groups
        )
        or scenario.devices.offline_outside_trace,
        "unlimited batteries": any(group.battery_j is None for group in groups),
    }
    return [text for text in applies if applies[text]]


def build_run_info(
    parts: Components, status: str, versions_by_round: list[dict[str, Any]]
) -> dict[str, Any]:
    epsilon = parts.accountant.epsilon if parts.accountant else math.inf
    return {
        "format_version": FORMAT_VERSION,
        "netsim_version": VERSION,
        "status": status,
        "message": None,
        "simulated_s": parts.progress.simulated_s,
        **{key: getattr(parts.progress, key) for key in RUN_INFO_KEYS},
        "reused_rounds": parts.memoizer.reused_round_count,
        "parameters": parts.learner.parameter_count,
        "epsilon": epsilon if math.isfinite(epsilon) else None,
        "idealisations": list_idealizations(parts.scenario, parts.uplink.scheme),
        "inert_keys": find_inert_keys(parts.scenario),
        "host_s": {task: round(spent_s, 4) for task, spent_s in parts.timer.seconds.items()},
        "versions": _get_library_versions(),
        "versions_by_round": versions_by_round,
        "machine": platform.machine(),
    }


def format_summary(info: dict[str, Any], directory: object) -> str:
    """Return the lines that end a run, from its run.json."""
    other_energy = f"; servers {info['server_j']:.4g} J"
    other_energy += f", backhaul {info['backhaul_j']:.4g} J" if info["backhaul_j"] else ""
    lines = {
        "Ended": f"after {info['rounds']} rounds: {END_REASONS[info['end_reason']]}",
        "Accuracy": info["accuracy"] is not None and f"{info['accuracy']:.1%} on the test set",
        "Privacy": info.get("epsilon") is not None
        and f"ε = {info['epsilon']:.4g} at privacy.delta",
        "Simulated": f"{info['simulated_s']:.4g} s",
        "Energy": f"devices {info['energy_j']:.4g} J{other_energy}",
        "Reused": info.get("reused_rounds")
        and f"the local training of {info['reused_rounds']} of {info['rounds']} rounds",
        "Beams": info["designs"]
        and f"{info['certified_designs']} of {info['designs']} certified optimal; "
        f"{info['designs_at_limit']} hit the node limit",
        "Empty": info["empty_rounds"]
        and f"no device uploaded in {info['empty_rounds']} rounds: devices.status has the cause",
        "Diverged": info["diverged_updates"]
        and f"{info['diverged_updates']} updates were not finite and were not sent: "
        "training.learning_rate or the noise is too high",
        "Silent": info.get("silent_rounds")
        and f"no neuron spiked in the last {info['silent_rounds']} rounds, so the hidden layers "
        "pass on no input: lower model.threshold, training.learning_rate or the noise",
        "No effect": format_inert_keys(info.get("inert_keys", {})),
        "Idealized": "; ".join(info["idealisations"]),
        "Trace": str(directory),
    }
    return "\n".join(f"{label:<10} {text}" for label, text in lines.items() if text)


@cache
def _get_library_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
