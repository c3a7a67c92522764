"""Column definitions of the tables, from which Arrow schemas and docs/tables.md are built."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from netsim.core.records import Status
from netsim.errors import InputError

FORMAT_VERSION = 2
VERSION_KEY = b"netsim.format_version"
PHASES = ("downlink", "compute", "control", "design", "uplink", "backhaul")


STATUSES = {
    Status.IDLE: "Could have taken part, and was not selected.",
    Status.UPLOADED: "Its update is in this round's sum.",
    Status.COMPUTING: "Asynchronous: still training when the round ended.",
    Status.WAITING: "Asynchronous: its update is ready, and waits for a later round.",
    Status.LATE: "Stopped training at the deadline.",
    Status.DEAD: "Its battery ran out, in this round or before.",
    Status.LEFT: "Went offline before it could report, and its work is lost.",
    Status.OFFLINE: "Away when the round began.",
    Status.UNREACHABLE: "Its mean SNR is under `control.min_snr_db`.",
    Status.NO_DATA: "Its share of the data is empty.",
    Status.DIVERGED: "Its update was not finite, and was not sent.",
    Status.REJECTED: "Reported, and the scheduler did not admit it.",
    Status.LOW_BATTERY: "Had insufficient energy for an upload at full power.",
    Status.EXCLUDED: "Left out by the uplink: truncated, or to meet `uplink.mse_target`.",
}

EVENT_KINDS = {
    "round-start": "The round begins.",
    "handover": "The device attaches to another cell.",
    "wake": "A dead device has harvested enough to return.",
    "probe": "All candidates start sending pilots.",
    "select": "The device is selected.",
    "backhaul-start": "The model or the sums set out on the backhaul.",
    "backhaul-end": "They have all arrived.",
    "broadcast-start": "A cell starts sending the model.",
    "broadcast-end": "That cell is done.",
    "train-start": "The device starts local training.",
    "train-end": "It has finished.",
    "late": "It stops at the deadline.",
    "leave": "It goes offline while training.",
    "death": "The device's battery is empty.",
    "report": "The device's report has arrived.",
    "design-start": "The server starts designing beams.",
    "design-end": "The designs are done.",
    "upload-start": "Resource blocks are granted: to the device, or to all if that is null.",
    "upload-end": "They are given back.",
    "update": "The global model changes.",
    "round-end": "The round ends.",
}

# Column name -> (pandas dtype, description). "int64" and "bool" are never null, so a column that is
# added to a released table must have another dtype: it is null in older traces.
Columns = dict[str, tuple[str, str]]
_ROUND = {"round": ("int64", "The round, from 1.")}
_CELL = {"cell": ("str", 'The cell\'s name; "main" without [cells].')}
_F = "float64"

TABLES: dict[str, Columns] = {
    "rounds": {
        **_ROUND,
        "start_s": (_F, "Simulated time at its start."),
        "end_s": (_F, "Simulated time at its end."),
        "latency_s": (_F, "Its length, which is the sum of the next six."),
        "downlink_s": (_F, "Broadcasting the model."),
        "compute_s": (_F, "Waiting for updates, or for a device to select."),
        "control_s": (_F, "Probes, pilots, reports and the server's feedback."),
        "design_s": (_F, "The server's work: the modelled delay of its designs."),
        "uplink_s": (_F, "The upload."),
        "backhaul_s": (_F, "The model on its way to the cells, and their sums to the cloud."),
        "selected": ("int64", "Devices selected."),
        "participants": ("int64", "Devices whose updates are in the sum."),
        "alive": ("int64", "Devices whose battery has not run out, at its end."),
        "energy_j": (_F, "The sum of all devices' four energies."),
        "server_j": (_F, "Spent by the edge servers."),
        "backhaul_j": (_F, "Spent by the backhaul."),
        "mse_predicted": (_F, "Expected error of one real parameter, through the true channels."),
        "mse_designed": (_F, "The same as the server expects it, taking its estimates as true."),
        "mse_measured": (_F, "‖ĝ − g‖² / d, against the exact sum over those that uploaded."),
        "noise_norm": (_F, "‖ĝ − g‖."),
        "train_loss": (_F, "The participants' local loss, weighted as their updates."),
        "epsilon": (_F, "With [privacy]: the largest ε of any device so far, at `privacy.delta`."),
        "accuracy": (_F, "On the test set, 0–1."),
        "loss": (_F, "On the test set. Null too if it is not finite."),
        "inference_s": (_F, "Time of one test sample on a device's hardware: the devices' mean."),
        "inference_j": (_F, "Its energy, from the spikes measured on the test set."),
    },
    "devices": {
        **_ROUND,
        "device": ("int64", "The device, from 0."),
        "group": ("str", 'Its group; "default" if it is in none.'),
        **_CELL,
        "status": ("str", "What became of it in this round: see below."),
        "staleness": (
            "Int64",
            "Updates of the model since it began the training that it reported.",
        ),
        "x_m": (_F, "Position at the round's start."),
        "y_m": (_F, "The same."),
        "z_m": (_F, "The same."),
        "gain_db": (_F, "Path gain to its cell, with shadowing and without fading."),
        "samples": ("int64", "The size of its share of the data."),
        "local_steps": ("Int64", "Optimizer steps of the local training that ran in this round."),
        "bits": ("Int64", "Bits per value of its digital upload."),
        "update_norm": (_F, "‖Δ‖ of the update that it reported."),
        "weight": (_F, "Its part in the sum, if it uploaded. A round's weights add up to 1."),
        "compute_s": (_F, "Time spent computing within this round."),
        "frequency_ghz": (_F, "The clock at which it computed."),
        "macs": (_F, "Multiply-accumulates that its hardware did within this round."),
        "accumulates": (_F, "Accumulates, likewise. Only event-driven hardware has any."),
        "neuron_updates": (_F, "Neuron updates, likewise."),
        "memory_bytes": (_F, "Memory traffic, likewise."),
        "spike_rate": (_F, "Spikes for each neuron and step, in that training."),
        "max_power_dbm": (_F, "Its power limit, if it reported."),
        "bandwidth_fraction": (_F, "The fraction of the band that it was allocated, if any."),
        "tx_power_w": (_F, "Mean radiated power in its upload."),
        "compute_j": (_F, "Spent on training."),
        "tx_j": (_F, "Spent on sending: pilots, report and upload."),
        "rx_j": (_F, "Spent on receiving: the broadcast and feedback."),
        "control_j": (_F, "The part of `tx_j` + `rx_j` that is control signaling."),
        "idle_j": (_F, "Spent the rest of the time."),
        "harvest_j": (_F, "Harvested and stored."),
        "battery_j": (_F, "Left at the round's end. Null if unlimited."),
    },
    "blocks": {
        **_ROUND,
        **_CELL,
        "start_s": (_F, "When the grant begins."),
        "end_s": (_F, "When it ends."),
        "first_rb": ("int64", "Its first resource block, from 0."),
        "rb_count": ("int64", "Its width in resource blocks."),
        "slots": ("int64", "Its length in slots."),
        "device": ("Int64", "Who holds it. Null when shared, as in AirComp."),
    },
    "designs": {
        **_ROUND,
        **_CELL,
        "block": ("int64", "The coherence block, from 0, counted along frequency first."),
        "method": (
            "str",
            "The beamformer or joint power control, `selection`, or `ris:` and its design.",
        ),
        "devices": ("int64", "Devices that the beam serves."),
        "value": (_F, "‖m‖² on the effective channels."),
        "lower_bound": (_F, "A proven bound on the least value."),
        "certified": ("bool", "Whether the bound proves the beam optimal within `uplink.gap`."),
        "nodes": ("int64", "Nodes searched, or iterations."),
        "hit_limit": ("bool", "Whether it stopped at its work limit."),
        "delay_s": (_F, "Its modelled delay."),
        "used": ("bool", "False for a trial whose beam did not serve the upload."),
    },
    "events": {
        "time_s": (_F, "When it happened."),
        **_ROUND,
        "kind": ("str", "What happened: see below."),
        "device": ("Int64", "To whom. Null for the server's events."),
    },
}
# The columns of a sweep's runs.parquet, after the label columns.
RUN_RESULT_DTYPES = {
    "status": "str",  # finished, failed or pending
    "end_reason": "str",
    "error": "str",
    "rounds": "Int64",
    "accuracy": "float64",
    "simulated_s": "float64",
    "energy_j": "float64",
    "path": "str",
    "netsim_version": "str",
}
_ARROW_TYPES = {
    "str": pa.string(),
    "bool": pa.bool_(),
    "boolean": pa.bool_(),
    "int64": pa.int64(),
    "Int64": pa.int64(),
    "float64": pa.float64(),
}


def build_schema(dtypes: Mapping[str, str]) -> pa.Schema:
    """Build an Arrow schema from pandas dtype names by column, with the format version.

    It includes pandas' metadata, without which a nullable integer would load as a float.
    """
    import pandas as pd  # `netsim check` builds no table, and does not need this import

    schema = pa.schema({name: _ARROW_TYPES[dtype] for name, dtype in dtypes.items()})
    frame = pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in dtypes.items()})
    metadata = pa.Table.from_pandas(frame, schema, preserve_index=False).schema.metadata
    return schema.with_metadata({**metadata, VERSION_KEY: str(FORMAT_VERSION)})


def _get_dtypes(table: str) -> dict[str, str]:
    return {name: dtype for name, (dtype, _) in TABLES[table].items()}


@cache
def get_schema(table: str) -> pa.Schema:
    """Return the schema of one of a run's `TABLES`."""
    return build_schema(_get_dtypes(table))


def build_sweep_schema(table: str, label_dtypes: Mapping[str, str]) -> pa.Schema:
    """Build the schema of a sweep's table: the label columns, then the table's own columns."""
    dtypes = RUN_RESULT_DTYPES if table == "runs" else _get_dtypes(table)
    labels = {name: dtype for name, dtype in label_dtypes.items() if name not in dtypes}
    return build_schema(labels | dtypes)


def get_format_version(schema: pa.Schema) -> int | None:
    """Return the format version of a stored schema, or None if netsim did not write it."""
    version = (schema.metadata or {}).get(VERSION_KEY)
    return None if version is None else int(version)


def build_batch(table: str, columns: Mapping[str, Any]) -> pa.RecordBatch:
    """Build rows of `table` from a list or array per column.

    NaN, None and negative values of an "Int64" column become null.
    """
    schema, arrays = get_schema(table), []
    for field, (name, (dtype, _)) in zip(schema, TABLES[table].items(), strict=True):
        values = columns[name]
        if dtype == "Int64":
            values = np.asarray(values, np.int64)
            values = pa.array(values, mask=values < 0)
        elif not isinstance(values, pa.Array):
            values = pa.array(values, field.type, from_pandas=True)
        arrays.append(values)
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def check_version(version: int, source: object) -> None:
    """Raise InputError if the format `version` of `source` is newer than FORMAT_VERSION."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version}, and this netsim reads up to {FORMAT_VERSION}. "
            "Upgrade netsim to open it."
        )
