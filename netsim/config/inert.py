"""Inert keys: those that cannot change a run's results, given the values of the other keys.

Every scenario key is listed once in `KEY_CONDITIONS`. A condition must not read the key that it
guards, and must hold whenever a plug-in could read that key: a false "inert" rejects a valid sweep.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from netsim.config.devices import DEFAULT_GROUP, DeviceConfig, GroupConfig
from netsim.config.dotted import GROUP_PREFIX, split_group_key, split_key
from netsim.config.keys import get_nested_section
from netsim.config.learning import EVENT_DATASETS
from netsim.config.scenario import Scenario
from netsim.core.plugins import is_plugin


@dataclass(frozen=True)
class Condition:
    """A necessary condition for a key to have an effect."""

    requirement: str  # completes "requires …", and names the enabling keys
    holds: Callable[[Scenario], Any]

    def __or__(self, other: Condition) -> Condition:
        return Condition(
            f"{self.requirement}, or {other.requirement}",
            lambda scenario: self.holds(scenario) or other.holds(scenario),
        )


def require_choice(key: str, *choices: str, plugin: bool = False) -> Condition:
    """Return the condition that `key` is one of `choices` or, with `plugin`, any plug-in."""
    section, name = key.split(".")

    def holds(scenario: Scenario) -> bool:
        value = getattr(getattr(scenario, section), name)
        return value in choices or (plugin and is_plugin(value))

    alternatives = [f'"{choice}"' for choice in choices] + ["a plug-in"] * plugin
    return Condition(f"{key} = {' or '.join(alternatives)}", holds)


def _has_mobile_devices(scenario: Scenario) -> bool:
    return any(
        count and group.speed_mps and group.radius_m
        for _, count, group in scenario.devices.list_groups()
    )


def _has_thermal_noise(scenario: Scenario) -> bool:
    control = scenario.control
    data_and_downlink = (scenario.channel.noise_dbm, scenario.downlink.noise_dbm)
    return None in (*data_and_downlink, control.noise_dbm, control.pilot_noise_dbm)


def _has_multiple_steps(scenario: Scenario) -> bool:
    training, groups = scenario.training, scenario.devices.list_groups()
    max_steps = max(group.local_steps or training.local_steps for _, _, group in groups)
    plugin_sets_steps = CUSTOM_SCHEDULING.holds(scenario) or is_plugin(training.algorithm)
    return bool(max_steps > 1 or training.local_epochs or plugin_sets_steps)


CUSTOM_ALLOCATOR = Condition(
    'a scheduling.allocator other than "fixed"', lambda s: s.scheduling.allocator != "fixed"
)
CUSTOM_SCHEDULING = require_choice("scheduling.policy", plugin=True) | CUSTOM_ALLOCATOR
TRAINING = Condition("training.enabled = true", lambda s: s.training.enabled)
NO_TRAINING = Condition("training.enabled = false", lambda s: not s.training.enabled)
SPIKING = Condition("model.spiking = true", lambda s: s.model.spiking)
MULTIPLE_TIME_STEPS = Condition("model.time_steps > 1", lambda s: s.model.time_steps > 1)
NO_EPOCHS = Condition("training.local_epochs unset", lambda s: s.training.local_epochs is None)
MULTIPLE_SGD_STEPS = Condition(
    "training.local_steps > 1, or training.local_epochs",
    _has_multiple_steps,
)
RATE_SCHEDULE = require_choice("training.schedule", "cosine", "linear", "exponential")
RATE_DECAY = Condition(
    "training.final_rate_fraction < 1", lambda s: s.training.final_rate_fraction < 1
)
READS_DATA = TRAINING | Condition(
    "a data.dataset without a published size, with data.input_shape or data.classes unset",
    lambda s: (
        s.data.dataset in EVENT_DATASETS
        or s.data.device_column
        or (
            (s.data.dataset in ("parquet", "images") or is_plugin(s.data.dataset))
            and not (s.data.input_shape and s.data.classes)
        )
    ),
)
NATURAL_PARTITION = Condition(
    "data.device_column or a data set plug-in",
    lambda s: s.data.device_column or is_plugin(s.data.dataset),
)
MAY_HAVE_EVENTS = Condition(
    "event data",
    lambda s: s.data.dataset in (*EVENT_DATASETS, "parquet") or is_plugin(s.data.dataset),
)
ENCODED_INPUTS = Condition(
    "a data.dataset other than n-mnist and shd", lambda s: s.data.dataset not in EVENT_DATASETS
)

POSITIONS_FILE = Condition("devices.positions_file", lambda s: s.devices.positions_file)
DISCS = Condition("devices.positions_file unset", lambda s: not s.devices.positions_file)
DISC_AREA = Condition("devices.radius_m > 0", lambda s: s.devices.radius_m)
MOBILE = Condition("devices.speed_mps > 0 and devices.radius_m > 0", _has_mobile_devices)
BATTERY = Condition("devices.battery_j", lambda s: s.devices.battery_j)
HARVESTING = Condition("devices.harvest_w > 0", lambda s: s.devices.harvest_w)
INTERMITTENT = Condition("devices.mean_online_s", lambda s: s.devices.mean_online_s)

UPLINK_PLUGIN = require_choice("uplink.scheme", plugin=True)
AIRCOMP = require_choice("uplink.scheme", "aircomp", "one-bit", plugin=True)
DIGITAL = require_choice("uplink.scheme", "ofdma", "tdma", "sdma", plugin=True)
RADIO_UPLINK = require_choice(
    "uplink.scheme", "aircomp", "one-bit", "ofdma", "tdma", "sdma", plugin=True
)
ERROR_TARGET = (
    CUSTOM_ALLOCATOR
    | require_choice("uplink.power_control", "back-off")
    | Condition("uplink.select_by_mse = true", lambda s: s.uplink.select_by_mse)
    | Condition("uplink.select_most_devices = true", lambda s: s.uplink.select_most_devices)
    | UPLINK_PLUGIN
)
NO_ABSOLUTE_TARGET = Condition("uplink.mse_target unset", lambda s: s.uplink.mse_target is None)
READS_ESTIMATES = (
    AIRCOMP
    | require_choice("uplink.scheme", "sdma")
    | require_choice(
        "scheduling.policy", "best-channel", "proportional-fair", "oort", "lyapunov", plugin=True
    )
    | CUSTOM_ALLOCATOR
)
ESTIMATED = require_choice("channel.csi", "estimated")
PILOT_ERROR = Condition(
    "channel.estimate_error_db unset", lambda s: s.channel.estimate_error_db is None
)
BLOCK_FADING = require_choice("channel.fading", "block")
CSI_AGING = Condition(
    'channel.csi = "estimated" with devices.speed_mps > 0',
    lambda s: s.channel.csi == "estimated" and (s.devices.positions_file or _has_mobile_devices(s)),
)
SURFACE = Condition("ris.elements > 0", lambda s: s.ris.elements)
POWER_LAW = require_choice("channel.model", "rician", plugin=True)
TR38901 = require_choice("channel.model", "umi", "uma", "rma", plugin=True)
READS_CARRIER = (
    BLOCK_FADING
    | CSI_AGING
    | TR38901
    | UPLINK_PLUGIN
    | Condition(
        "uplink.subcarrier_spacing_khz = 60", lambda s: s.uplink.subcarrier_spacing_khz == 60
    )
)

CUSTOM_RULE = Condition(
    'an aggregation.rule other than "mean"', lambda s: s.aggregation.rule != "mean"
)
PRIVATE = Condition("privacy.clip_norm", lambda s: s.privacy.clip_norm)
ASYNCHRONOUS = require_choice("aggregation.mode", "buffered", "periodic")
SELECTS_SUBSET = Condition(
    'a scheduling.policy other than "all"', lambda s: s.scheduling.policy != "all"
)

# By section: space-separated keys, and the conditions that must all hold for them to have an
# effect. The conditions of a key that a group can set see that group's values in `devices`.
KEY_CONDITIONS: dict[str, dict[str, tuple[Condition, ...]]] = {
    "": {"seed rounds": ()},
    "server": {
        "antennas static_power_w amplifier_efficiency": (),
        "position_m": (Condition("a scenario without [cells]", lambda s: not s.cells),),
        "design_power_w": (AIRCOMP,),
    },
    "devices": {
        "count positions_file center_m max_power_dbm amplifier_efficiency circuit_power_w": (),
        "rx_power_w idle_power_w battery_j hardware frequency_ghz slowdown mean_online_s": (),
        "local_steps": (),
        "attack": (TRAINING | PRIVATE,),
        "attack_options": (Condition("devices.attack", lambda s: s.devices.attack),),
        "bits": (DIGITAL,),
        "trace_columns trace_start_time trace_origin_deg offline_outside_trace": (POSITIONS_FILE,),
        "radius_m": (DISCS,),
        "speed_mps": (DISCS, DISC_AREA),
        "mobility": (DISCS, MOBILE),
        "velocity_memory_s": (DISCS, MOBILE, require_choice("devices.mobility", "gauss-markov")),
        "harvest_w": (BATTERY,),
        "restart_fraction": (BATTERY, HARVESTING),
        "mean_offline_s": (INTERMITTENT,),
    },
    "channel": {
        "model options fading": (),
        "reference_gain_db path_loss_exponent rician_k shadowing_db": (POWER_LAW,),
        "indoor_fraction": (TR38901,),
        "building_loss": (
            require_choice("channel.model", "umi", "uma", plugin=True),
            Condition("channel.indoor_fraction > 0", lambda s: s.channel.indoor_fraction),
            Condition("channel.carrier_ghz >= 6", lambda s: s.channel.carrier_ghz >= 6),
        ),
        "carrier_ghz": (READS_CARRIER,),
        "shadowing_distance_m": (
            POWER_LAW,
            Condition("channel.shadowing_db > 0", lambda s: s.channel.shadowing_db),
        ),
        "coherence_rbs": (BLOCK_FADING,),
        "coherence_slots": (BLOCK_FADING, RADIO_UPLINK),
        "pilots_each_block": (BLOCK_FADING, AIRCOMP),
        "noise_dbm": (
            RADIO_UPLINK
            | require_choice("scheduling.policy", "proportional-fair", plugin=True)
            | CUSTOM_ALLOCATOR,
        ),
        "noise_figure_db": (
            Condition("channel.noise_dbm, or another link's noise_dbm, unset", _has_thermal_noise),
        ),
        "csi": (READS_ESTIMATES,),
        "estimate_error_db": (ESTIMATED, READS_ESTIMATES),
        "phase_error_deg": (AIRCOMP,),
    },
    "uplink": {
        "scheme options bandwidth_mhz carrier_count subcarrier_spacing_khz resource_blocks": (),
        "shared_spectrum": (Condition("two or more [cells]", lambda s: len(s.cells) > 1),),
        "overhead_symbols snr_gap_db max_bits_per_symbol": (),
        "beamformer beamformer_options gap max_nodes design_fixed_s design_step_s": (AIRCOMP,),
        "power_control select_by_mse select_most_devices update_correlation": (AIRCOMP,),
        "truncation_gain_db": (
            AIRCOMP,
            require_choice("uplink.power_control", "truncated") | UPLINK_PLUGIN,
        ),
        "mse_target": (AIRCOMP, ERROR_TARGET),
        "mse_target_db": (AIRCOMP, ERROR_TARGET, NO_ABSOLUTE_TARGET | UPLINK_PLUGIN),
        "bits": (DIGITAL,),
        "top_k_fraction digital_power": (DIGITAL,),
        "vote_step": (TRAINING, require_choice("uplink.scheme", "one-bit", plugin=True)),
        "allocation": (require_choice("uplink.scheme", "ofdma", plugin=True),),
    },
    "ris": {
        "elements": (),
        "position_m phase_bits design options element_power_w": (SURFACE,),
        "reference_gain_db path_loss_exponent rician_k": (SURFACE,),
    },
    "downlink": {"power_dbm bits noise_dbm": ()},
    "control": {
        "noise_dbm min_snr_db": (),
        "pilot_noise_dbm": (ESTIMATED, PILOT_ERROR, READS_ESTIMATES),
    },
    "scheduling": {
        "policy options allocator allocator_options deadline_s round_deadline_s probe retry_s": (),
        "time_weight_w": (require_choice("scheduling.allocator", "weighted", plugin=True),),
        "devices_per_round": (SELECTS_SUBSET | CUSTOM_ALLOCATOR,),
    },
    "aggregation": {
        "mode transforms transform_options rule rule_options": (),
        "server_optimizer server_optimizer_options": (TRAINING,),
        "edge_rounds": (),
        "group_count": (AIRCOMP | CUSTOM_RULE,),
        "buffer_size": (require_choice("aggregation.mode", "buffered"),),
        "period_s": (require_choice("aggregation.mode", "periodic"),),
        "staleness_exponent": (ASYNCHRONOUS,),
        "damp_stale": (
            TRAINING,
            ASYNCHRONOUS,
            Condition(
                "aggregation.staleness_exponent > 0", lambda s: s.aggregation.staleness_exponent
            ),
        ),
        "server_learning_rate": (TRAINING,),
    },
    "privacy": {"clip_norm noise_multiplier": (), "delta": (PRIVATE,)},
    "stop": {"accuracy time_s energy_j": ()},
    "cells.NAME": {"position_m": ()},
    "backhaul": {"routers": (Condition("backhaul.links", lambda s: s.backhaul.links),)},
    "backhaul.links.NAME": {"between rate_mbps delay_s energy_j_per_bit": ()},
    "data": {
        "dataset cache samples_per_device test_fraction validation_fraction": (),
        "time_axis device_column": (),
        "input_column label_column": (READS_DATA,),
        "device_subset": (NATURAL_PARTITION,),
        "path options resize_pixels": (READS_DATA,),
        "partition shift_pixels flip": (TRAINING,),
        "dirichlet_alpha": (TRAINING, require_choice("data.partition", "dirichlet")),
        "shards_per_device": (TRAINING, require_choice("data.partition", "shards")),
        "size_sigma": (TRAINING, require_choice("data.partition", "unequal")),
        "input_shape": (NO_TRAINING | MAY_HAVE_EVENTS,),
        "classes": (NO_TRAINING,),
    },
    "model": {
        "name options spiking": (),
        "initial": (TRAINING,),
        "time_steps": (SPIKING | MAY_HAVE_EVENTS,),
        "encoding": (SPIKING | TRAINING, ENCODED_INPUTS),
        "threshold surrogate surrogate_scale": (TRAINING, SPIKING),
        "reset reset_gradient": (TRAINING, SPIKING, MULTIPLE_TIME_STEPS),
        "leak": (
            TRAINING,
            SPIKING,
            MULTIPLE_TIME_STEPS,
            require_choice("model.neuron", "lif", "plif"),
        ),
        "neuron": (SPIKING,),
        "spike_rate": (NO_TRAINING, SPIKING),
    },
    "training": {
        "enabled algorithm algorithm_options batch_size local_epochs": (),
        "local_steps": (NO_EPOCHS,),
        "learning_rate weight_decay warmup_rounds precision device kernels threads": (TRAINING,),
        "proximal_mu": (TRAINING, MULTIPLE_SGD_STEPS),
        "momentum": (TRAINING, MULTIPLE_SGD_STEPS, require_choice("training.optimizer", "sgd")),
        "optimizer": (),
        "schedule": (TRAINING, RATE_DECAY),
        "schedule_rounds": (TRAINING, RATE_SCHEDULE, RATE_DECAY),
        "final_rate_fraction": (TRAINING, RATE_SCHEDULE),
    },
    "evaluation": {"every_rounds max_samples": (TRAINING,)},
    "storage": {"update_budget_mb reuse_budget_mb memory_limit_mb": ()},
}

_CONDITIONS_BY_KEY = {
    f"{section}.{name}": conditions
    for section, rows in KEY_CONDITIONS.items()
    for names, conditions in rows.items()
    for name in names.split()
}


def get_unmet_requirement(scenario: Scenario, key: str) -> str | None:
    """Return what the dotted `key` requires to have an effect, or None if it may have one.

    An entry of an options table, such as "uplink.beamformer_options.steps", counts as the table.
    """
    key = re.sub(r"(?<=\.attack_options)\..*", "", key)
    group_key = split_group_key(key)
    section, name = ("devices", group_key[1]) if group_key else (*split_key(key), "")[:2]
    conditions = _CONDITIONS_BY_KEY.get(f"{section}.{name}", ())
    if section != "devices" or name not in DeviceConfig.model_fields or not scenario.devices.groups:
        return _join_unmet(scenario, conditions)

    groups = scenario.devices.groups
    if group_key:
        group_name = group_key[0]
        affected_groups = {group_name}
        requirement: str | None = f"{GROUP_PREFIX}{group_name}.count > 0"
    else:
        affected_groups = {DEFAULT_GROUP} | {
            n for n in groups if name not in groups[n].model_fields_set
        }
        requirement = f"a device whose group in devices.groups does not set {name}"
    for group_name, device_count, group in scenario.devices.list_groups():
        if device_count and group_name in affected_groups:
            requirement = _join_unmet(scenario.model_copy(update={"devices": group}), conditions)
            if requirement is None:
                break
    return requirement


def find_inert_keys(scenario: Scenario) -> dict[str, str]:
    """Map each inert key that differs from its default to what it requires to have an effect."""
    return {
        key: requirement
        for key in _iter_changed_keys(scenario, scenario, "")
        if (requirement := get_unmet_requirement(scenario, key))
    }


def format_inert_keys(inert_keys: Mapping[str, str]) -> str:
    """Return the result of `find_inert_keys` as one line, with keys grouped by requirement."""
    keys_by_requirement: dict[str, list[str]] = {}
    for key, requirement in inert_keys.items():
        keys_by_requirement.setdefault(requirement, []).append(key)
    return "; ".join(
        f"{', '.join(keys)} (requires {requirement})"
        for requirement, keys in keys_by_requirement.items()
    )


def _join_unmet(scenario: Scenario, conditions: tuple[Condition, ...]) -> str | None:
    unmet = [condition.requirement for condition in conditions if not condition.holds(scenario)]
    return ", and also ".join(unmet) or None


def _iter_changed_keys(scenario: Scenario, section: BaseModel, prefix: str) -> Iterator[str]:
    """Yield the keys of `section` that differ from their defaults. A group's are `devices`."""
    is_group = isinstance(section, GroupConfig)
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        nested_type, is_named = get_nested_section(field)
        if nested_type and is_named:
            for label, member in value.items():
                yield from _iter_changed_keys(scenario, member, f"{prefix}{name}.{label}.")
        elif nested_type:
            yield from _iter_changed_keys(scenario, value, f"{prefix}{name}.")
        elif is_group:
            if name in section.model_fields_set and value != getattr(scenario.devices, name):
                yield prefix + name
        elif value != field.default:
            yield prefix + name
