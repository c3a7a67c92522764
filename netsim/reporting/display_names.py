"""Readable names of scenario keys and values: "noise −30 dBm" for `channel.noise_dbm = -30`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

UNITS = {
    **{"s": "s", "j": "J", "w": "W", "m": "m", "mps": "m/s", "deg": "deg", "mb": "MB"},
    **{"db": "dB", "dbm": "dBm", "khz": "kHz", "mhz": "MHz", "ghz": "GHz", "mbps": "Mbit/s"},
}
# These names mean nothing without their section.
AMBIGUOUS_NAMES = {"name", "count", "enabled", "mode", "model", "bits"}
KEY_NAMES = {
    "devices.count": "devices",
    "devices.frequency_ghz": "clock",
    "model.name": "model",
    "uplink.mse_target": "MSE target",
    "uplink.mse_target_db": "MSE target",
    "uplink.scheme": "uplink",
    "channel.csi": "CSI",
    "channel.rician_k": "Rician K",
    "ris.elements": "RIS elements",
}
SCHEME_NAMES = {"aircomp": "AirComp", "ofdma": "OFDMA", "tdma": "TDMA", "sdma": "SDMA"}


def format_value(value: Any) -> str:
    """Format a key's value as it is written in a scenario file."""
    if pd.isna(value):
        return "none"
    if pd.api.types.is_bool(value):
        return str(value).lower()
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def split_key(key: str, *, qualified: bool = False) -> tuple[str, str]:
    """Return the readable name and the unit of a dotted key. `qualified` keeps its section."""
    *sections, last = key.split(".")
    stem, _, suffix = last.rpartition("_")
    name, unit = (stem, UNITS[suffix]) if stem and suffix in UNITS else (last, "")
    if key in KEY_NAMES and not qualified:
        return KEY_NAMES[key], unit
    words = [*sections, name] if qualified or last in AMBIGUOUS_NAMES else [name]
    if sections[:2] == ["devices", "groups"]:
        return " ".join([*sections[2:], name.replace("_", " ")]), unit
    return " ".join(words).replace("_", " "), unit


def name_keys(keys: Sequence[str]) -> dict[str, str]:
    """Return a readable name for each of `keys`, with its section if two would be equal."""
    counts = Counter(split_key(key)[0] for key in keys)
    return {key: split_key(key, qualified=counts[split_key(key)[0]] > 1)[0] for key in keys}


def describe_value(key: str, value: Any, *, with_unit: bool = True) -> str:
    """Format `value` of `key` for display."""
    text = format_value(value)
    if not pd.api.types.is_number(value) or pd.api.types.is_bool(value) or pd.isna(value):
        return SCHEME_NAMES.get(text, text) if key == "uplink.scheme" else text
    return f"{text.replace('-', '−')} {split_key(key)[1] if with_unit else ''}".rstrip()


def describe_setting(row: Mapping[str, Any], keys: Sequence[str]) -> str:
    """Describe the values of `keys` in `row`, as in "OFDMA, noise −30 dBm"."""
    return ", ".join(
        SCHEME_NAMES[row[key]]
        if key == "uplink.scheme" and row[key] in SCHEME_NAMES
        else f"{name} {describe_value(key, row[key])}"
        for key, name in name_keys(keys).items()
    )


def format_axis_label(key: str) -> str:
    """Return the axis label of a dotted key, such as "Noise (dBm)"."""
    name, unit = split_key(key)
    return name[:1].upper() + name[1:] + (f" ({unit})" if unit else "")
