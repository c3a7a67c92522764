"""The inputs of training that are fixed for a run, and the runs whose training is reusable."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import netsim.errors
from netsim.config import load_scenario
from netsim.config.format_1 import FORMAT_1_KEYS
from netsim.config.identity import compute_input_digests, flatten_config
from netsim.core.plugins import is_plugin
from netsim.core.serialization import encode_value

if TYPE_CHECKING:
    from netsim.simulation.components import Components

# Keys in these sections cannot depend on the network, so hashing their values is sufficient.
LEARNING_PREFIXES = (
    *("data.", "model.", "training."),
    *("aggregation.rule", "aggregation.server_", "aggregation.transform"),
)
LEARNING_KEYS = {
    "seed",
    "devices.count",
    "downlink.bits",
    "evaluation.max_samples",
    "aggregation.mode",
}
# These keys reach training only through the inputs that are hashed in each round. A key in neither
# set disables reuse unless it has its default. Add one only after checking how it reaches training.
NETWORK_KEYS = FORMAT_1_KEYS | {
    *("devices.local_steps", "devices.bits", "devices.offline_outside_trace"),
    *("uplink.carrier_count", "uplink.mse_target_db", "uplink.update_correlation"),
    *("scheduling.allocator", "scheduling.allocator_options", "scheduling.round_deadline_s"),
    *("scheduling.time_weight_w", "aggregation.group_count"),
    *("devices.trace_columns", "devices.trace_start_time", "devices.trace_origin_deg"),
    *("channel.indoor_fraction", "channel.building_loss"),
    *("uplink.shared_spectrum", "uplink.select_most_devices"),
}
NETWORK_PREFIXES = ("cells.", "backhaul.links.", "ris.")
LIBRARIES = ("numpy", "scipy", "numba", "torch", "norse", "scikit-learn")


def compute_hash(*values: Any) -> str:
    """Return the SHA-256 of plain data, including the dtypes, shapes and bits of its arrays."""
    arrays: dict[str, Any] = {}
    digest = hashlib.sha256(json.dumps(encode_value(values, arrays)).encode())
    for array in arrays.values():
        digest.update(f"{array.dtype.str}{array.shape}".encode() + np.asarray(array).tobytes())
    return digest.hexdigest()


def select_learning_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `settings`, by dotted key, that training reads directly."""
    return {key: settings[key] for key in sorted(settings) if _is_learning_key(key)}


def find_reuse_obstacle(parts: Components) -> str | None:
    """Return why the inputs of this run's training cannot be identified, or None if they can."""
    if parts.server is None:
        return "training.enabled is false"
    settings, defaults = flatten_config(parts.scenario), flatten_config(load_scenario())
    for key, value in settings.items():
        if _is_learning_key(key):
            names = value if isinstance(value, list) else [value]
            if any(isinstance(name, str) and is_plugin(name) for name in names):
                return f"{key} is a plug-in, whose result may depend on more than its arguments"
            continue
        if key.startswith("devices.groups."):
            key = f"devices.{key.rpartition('.')[2]}"
        is_known = key in NETWORK_KEYS or key.startswith(NETWORK_PREFIXES)
        if not is_known and value != defaults.get(key, "none"):
            return f"{key} is set"
    channel_model = parts.radio.propagation.model.component
    channel_state = channel_model.state_dict()
    if not channel_model.is_builtin or channel_state["instance"] or channel_state["unsaved"]:
        return f"channel.model = {channel_model.name} may have state"
    if not parts.uplink.scheme.declares_reception_inputs():
        return f"uplink.scheme = {parts.uplink.component.name} has its own receive()"
    return None


def compute_base_hash(parts: Components) -> str:
    """Hash the learning settings, their input files, the code, and the host's processor."""
    from netsim.training.execution import describe_processor

    scenario = load_scenario(parts.scenario, parts.learner.resolved)
    return compute_hash(
        json.dumps(select_learning_settings(flatten_config(scenario)), sort_keys=True),
        select_learning_settings(compute_input_digests(scenario)),
        parts.learner.sample_counts,
        parts.devices.default_settings["local_steps"],  # a client algorithm may scale by them
        parts.uplink.component.is_builtin,  # a plug-in's sums are computed on the CPU
        describe_processor(scenario.training.device),
        _hash_code(),
    )


def _is_learning_key(key: str) -> bool:
    return key in LEARNING_KEYS or key.startswith(LEARNING_PREFIXES)


@cache
def _hash_code() -> str:
    digest = hashlib.sha256(" ".join(map(version, LIBRARIES)).encode())
    for path in sorted(Path(netsim.errors.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
