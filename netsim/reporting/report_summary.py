"""Describe what a report's runs simulated: their configuration, headline and idealizations."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import pandas as pd

from netsim.errors import InputError
from netsim.reporting import display_names, metrics
from netsim.reporting.comparison import Comparison
from netsim.reporting.settings import flatten_scenario
from netsim.reporting.tables import NOT_MEASURED, format_number

MAX_LISTED_VALUES = 6
DIGITAL_SCHEMES = {"ofdma", "tdma", "sdma"}
# The phrase for each key, by topic. A key that is absent or unset in all runs has no phrase.
PHRASES = {
    "Devices": {
        "devices.count": "{} devices",
        "devices.hardware": "hardware {}",
        "devices.frequency_ghz": "clock {}",
        "devices.max_power_dbm": "up to {}",
        "devices.battery_j": "battery {}",
        "devices.speed_mps": "moving at {}",
    },
    "Radio": {
        "server.antennas": "{} antennas per server",
        "uplink.bandwidth_mhz": "bandwidth {}",
        "channel.carrier_ghz": "carrier {}",
        "channel.model": "{} channel",
        "channel.csi": "{} CSI",
        "channel.noise_dbm": "noise {}",
        "uplink.shared_spectrum": "shared spectrum {}",
    },
    "Uplink": {
        "uplink.scheme": "{}",
        "uplink.beamformer": "beamformer {}",
        "uplink.power_control": "power control {}",
        "uplink.bits": "{} bits per value",
        "uplink.top_k_fraction": "top-k fraction {}",
    },
    "Learning": {
        "data.dataset": "data set {}",
        "data.partition": "{} partition",
        "model.name": "model {}",
        "model.spiking": "spiking {}",
        "model.time_steps": "{} time steps",
        "training.algorithm": "algorithm {}",
        "training.local_steps": "{} local steps",
        "training.local_epochs": "{} local epochs",
        "training.enabled": "training {}",
        "privacy.clip_norm": "privacy clip norm {}",
        "privacy.noise_multiplier": "noise multiplier {}",
    },
    "Rounds": {
        "rounds": "up to {}",
        "aggregation.mode": "{}",
        "scheduling.policy": "scheduler {}",
        "scheduling.devices_per_round": "{} devices per round",
        "scheduling.deadline_s": "deadline {}",
        "scheduling.allocator": "allocator {}",
        "aggregation.rule": "rule {}",
        "aggregation.server_optimizer": "server optimizer {}",
    },
}
# A key has no phrase if it has this value in all runs.
NEUTRAL_VALUES = {
    "devices.speed_mps": 0,
    "uplink.shared_spectrum": False,
    "training.enabled": True,
    "privacy.noise_multiplier": 0,
    "training.algorithm": "fedavg",
    "scheduling.allocator": "fixed",
    "aggregation.rule": "mean",
    "aggregation.server_optimizer": "sgd",
}


@dataclass(frozen=True)
class Summary:
    """What was simulated.

    Attributes
    ----------
    description : dict
        A sentence per topic.
    scenario : dict
        The values of every key, formatted.
    idealizations : dict
        Each idealization, and the number of settings that it applies to if not all.
    versions : list of str
        The netsim versions that simulated the runs.
    """

    description: dict[str, str]
    scenario: dict[str, str]
    idealizations: dict[str, str]
    versions: list[str]


def build_summary(comparison: Comparison) -> Summary:
    """Summarize the scenario and run.json of the first run of each setting."""
    values: dict[str, dict[Any, None]] = {}  # each key's distinct values, in order
    idealizations: Counter[str] = Counter()
    first_runs = comparison.started_runs.drop_duplicates("setting")
    for run_id in first_runs.index:
        try:
            trace = comparison.get_trace(run_id)
        except InputError:  # a sweep's tables can be copied without its run directories
            continue
        idealizations.update(trace.info.get("idealisations", []))
        for key, value in flatten_scenario(trace.scenario).items():
            values.setdefault(key, {})[value] = None
    values["seed"] = dict.fromkeys(comparison.runs["seed"].dropna())
    return Summary(
        description=_describe_runs(comparison, {key: list(values[key]) for key in values}),
        scenario={
            key: _join_values([*map(display_names.format_value, values[key])]) for key in values
        },
        idealizations={
            text: "" if count == len(first_runs) else f"in {count} of {len(first_runs)} settings"
            for text, count in idealizations.items()
        },
        versions=_collect_versions(comparison),
    )


def build_headline(comparison: Comparison) -> dict[str, str]:
    """Return the headline values: the results of one run, or the counts of several."""
    runs = comparison.runs
    if len(runs) != 1:
        return {
            "Runs": f"{len(runs):,}",
            "Finished": f"{(runs['status'] == 'finished').sum():,}",
            "Settings": f"{len(comparison.settings):,}",
            "Seeds": f"{runs['seed'].nunique():,}",
        }
    row = metrics.totals(comparison).iloc[0]
    values = {
        "Test accuracy": format_number(100 * row["accuracy"], "%"),
        "Rounds": format_number(row["rounds"]),
        "Simulated time": format_number(row["time_s"], " s"),
        "Devices' energy": format_number(row["energy_j"], " J"),
    }
    return {name: text for name, text in values.items() if text != NOT_MEASURED}


def _describe_runs(comparison: Comparison, values: dict[str, list[Any]]) -> dict[str, str]:
    omitted = _find_irrelevant_keys(values)
    topics = {
        topic: [
            phrase.format(_describe_values(key, values[key]))
            for key, phrase in phrases.items()
            if key not in omitted
            and values.get(key, [None]) not in ([None], [NEUTRAL_VALUES.get(key)])
        ]
        for topic, phrases in PHRASES.items()
    }
    for topic, prefix, suffix, noun in (
        ("Devices", "devices.groups.", ".count", "groups"),
        ("Radio", "cells.", ".position_m", "cells"),
    ):
        names = [
            key[len(prefix) : -len(suffix)]
            for key in values
            if key.startswith(prefix) and key.endswith(suffix)
        ]
        if names:
            topics[topic].append(f"{noun}: {_join_values(names, 'and')}")
    if any(value is not None for value in values.get("ris.position_m", [])):
        topics["Radio"].append("a reflecting surface")
    description = {topic: "; ".join(phrases) for topic, phrases in topics.items() if phrases}

    keys = [key for key in comparison.setting_columns if "." in key]
    key_values = {key: list(comparison.runs[key].astype(object).drop_duplicates()) for key in keys}
    varied = [
        f"{key}: {_describe_values(key, distinct)}"
        for key, distinct in key_values.items()
        if len(distinct) > 1
    ]
    if varied:
        description["Varied"] = "; ".join(varied)
    if seeds := values["seed"]:
        description["Seeds" if len(seeds) > 1 else "Seed"] = _join_values(
            [*map(display_names.format_value, seeds)], "and"
        )
    return description


def _find_irrelevant_keys(values: dict[str, list[Any]]) -> set[str]:
    """Return the keys of PHRASES that have no effect in any run."""
    schemes = set(values.get("uplink.scheme", []))
    is_irrelevant = {
        "uplink.beamformer": schemes <= DIGITAL_SCHEMES | {"ideal"},
        "uplink.power_control": schemes <= DIGITAL_SCHEMES | {"ideal"},
        "uplink.bits": schemes.isdisjoint(DIGITAL_SCHEMES),
        "uplink.top_k_fraction": schemes.isdisjoint(DIGITAL_SCHEMES),
        "privacy.noise_multiplier": values.get("privacy.clip_norm") == [None],
        "model.time_steps": values.get("model.spiking") == [False],
        "training.local_steps": None not in values.get("training.local_epochs", [None]),
        "scheduling.devices_per_round": values.get("scheduling.policy") == ["all"],
        "devices.speed_mps": None not in values.get("devices.positions_file", [None]),
    }
    return {key for key in is_irrelevant if is_irrelevant[key]}


def _describe_values(key: str, values: list[Any]) -> str:
    if all(map(pd.api.types.is_bool, values)):
        return _join_values(["on" if value else "off" for value in values])
    return _join_values([display_names.describe_value(key, value) for value in values])


def _join_values(texts: list[str], conjunction: str = "or") -> str:
    if len(texts) > MAX_LISTED_VALUES:
        return f"{texts[0]}, {texts[1]}, …, {texts[-1]} ({len(texts):,} values)"
    return f" {conjunction} ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def _collect_versions(comparison: Comparison) -> list[str]:
    versions: list[Any] = []
    for trace in comparison.traces:
        if trace.is_sweep:  # the column is null for the runs of 0.1.0, which did not write it
            finished = trace.runs.loc[trace.runs["status"] == "finished", "netsim_version"]
            versions += finished.fillna("0.1.0").str.split(", ").explode().tolist()
        else:
            entries = trace.info.get("versions_by_round", [trace.info])
            versions += [entry.get("netsim_version") for entry in entries]
    return sorted(set(filter(None, versions)))
