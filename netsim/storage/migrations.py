"""Upgrades of tables and scenarios that an older format stored. Version 0.1.0 wrote format 1."""

import math
from typing import Any

import pyarrow as pa

from netsim.config.base import UNSET
from netsim.config.radio import MAX_CARRIER_RBS, UplinkConfig
from netsim.storage.schemas import get_format_version

# The defaults that have changed since format 1, with their former values.
FORMAT_1_DEFAULTS = {
    "uplink.power_control": "zero-forcing",
    "aggregation.damp_stale": False,
}
FORMAT_1_TRACE_DEFAULTS = {"trace_start_time": 0}  # in [devices], with a positions file


def get_format_1_defaults(has_positions_file: bool) -> dict[str, Any]:
    return FORMAT_1_DEFAULTS | ({"devices": FORMAT_1_TRACE_DEFAULTS} if has_positions_file else {})


def is_current_schema(stored: pa.Schema, current: pa.Schema) -> bool:
    return stored.equals(current) and get_format_version(stored) == get_format_version(current)


def upgrade_table(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `rows` with the columns of `schema`. A column that `rows` lacks is null."""
    names = set(rows.column_names)
    columns = [rows[f.name] if f.name in names else pa.nulls(len(rows), f.type) for f in schema]
    return pa.table(columns, schema=schema)


def upgrade_scenario(table: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return a stored, resolved scenario as a table that validates today. Idempotent.

    Keys that its format lacked stay unset, so validation gives them their defaults.
    """
    if format_version > 1 or "carrier_count" in table["uplink"]:
        return table
    if table["devices"]["positions_file"] != UNSET:
        table = table | {"devices": table["devices"] | FORMAT_1_TRACE_DEFAULTS}
    # Format 1 had no limit on the resource blocks of one carrier.
    uplink = UplinkConfig.model_construct(**table["uplink"])
    rb_count = uplink.count_resource_blocks(table["channel"]["carrier_ghz"])
    carrier_count = max(math.ceil(rb_count / MAX_CARRIER_RBS), 1)
    return table | {"uplink": table["uplink"] | {"carrier_count": carrier_count}}
