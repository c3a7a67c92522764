"""The rows of a round. Only `RoundRecorder` makes them, and only for declared columns."""

import math
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netsim.channel.channels import Channels
from netsim.core.records import STATUS_LABELS, DeviceIds
from netsim.core.units import TICKS_PER_S, ticks_to_seconds
from netsim.devices.energy_meter import Activity
from netsim.devices.table import DeviceTable
from netsim.simulation.rows import Labels, RoundResult
from netsim.storage.schemas import PHASES, TABLES

OPERATION_COLUMNS = ("macs", "accumulates", "neuron_updates", "memory_bytes")
ENERGY_COLUMNS = {
    "compute_j": Activity.COMPUTE,
    "tx_j": Activity.TX,
    "rx_j": Activity.RX,
    "idle_j": Activity.IDLE,
}
# The columns of `devices` that phases record, with the value that stands for null.
RECORDED_DEVICE_COLUMNS = {
    **dict.fromkeys(("staleness", "bits"), -1),
    **dict.fromkeys(("update_norm", "weight", "tx_power_w"), np.nan),
    **dict.fromkeys(("max_power_dbm", "bandwidth_fraction"), np.nan),
}


class RoundRecorder:
    def __init__(self, number: int, device_count: int) -> None:
        self.number = number
        self.phase_ticks = dict.fromkeys(PHASES, 0)
        self.values: dict[str, Any] = dict.fromkeys(TABLES["rounds"])
        self.record(round=number, server_j=0.0, backhaul_j=0.0)
        self.device_values = {
            name: np.full(device_count, null) for name, null in RECORDED_DEVICE_COLUMNS.items()
        }
        self.events: list[tuple[int, str, int]] = []
        self.rows: dict[str, list[dict[str, Any]]] = {"blocks": [], "designs": []}

    def record(self, **values: Any) -> None:
        """Set columns of `rounds`."""
        _validate_columns("rounds", values, self.values)
        self.values.update(values)

    def add_energy(self, column: str, energy_j: float) -> None:
        self.values[column] += energy_j

    def record_devices(self, device_ids: DeviceIds, **values: ArrayLike) -> None:
        """Set columns of `devices`, in the rows of `device_ids`."""
        _validate_columns("devices", values, self.device_values)
        for name, value in values.items():
            self.device_values[name][device_ids] = value

    def add_row(self, table: str, **values: Any) -> None:
        """Append to `blocks` or `designs`. `cell` is an index."""
        _validate_columns(table, values, TABLES[table])
        self.rows[table].append(values)

    def mark_designs_unused(self, cell: int) -> None:
        for row in self.rows["designs"]:
            row["used"] &= row["cell"] != cell

    def log_event(self, kind: str, ticks: ArrayLike, device_ids: DeviceIds | int = -1) -> None:
        """Record an event for each of `device_ids`, or by default for the server."""
        if isinstance(device_ids, int) and isinstance(ticks, int):
            self.events.append((ticks, kind, device_ids))
        elif ids := np.asarray(device_ids).tolist():
            times = [ticks] * len(ids) if isinstance(ticks, int) else np.asarray(ticks).tolist()
            self.events += zip(times, [kind] * len(ids), ids, strict=True)

    def build_result(
        self, devices: DeviceTable, channels: Channels, cell_names: Sequence[str]
    ) -> RoundResult:
        """Return the rows of the finished round."""
        self.record(**{f"{name}_s": ticks_to_seconds(t) for name, t in self.phase_ticks.items()})
        tables = {
            "rounds": {k: [v if math.isfinite(v or 0) else None] for k, v in self.values.items()},
            "devices": self._build_device_columns(devices, channels, cell_names),
            "events": self._build_event_columns(),
        }
        for name, rows in self.rows.items():
            if rows:
                rows = [
                    row | {"round": self.number, "cell": cell_names[row["cell"]]} for row in rows
                ]
                tables[name] = {column: [row[column] for row in rows] for column in TABLES[name]}
        return RoundResult(tables)

    def _build_device_columns(
        self, devices: DeviceTable, channels: Channels, cell_names: Sequence[str]
    ) -> dict[str, Any]:
        meter, jobs, position_m = devices.meter, devices.jobs, channels.motion.position_m
        computed_mask = meter.compute_s > 0
        operation_counts = jobs["operations_per_s"].T * meter.compute_s
        return {
            "round": np.full(len(jobs), self.number),
            "device": devices.device_ids,
            "group": Labels(devices.group_names, devices.group),
            "cell": Labels(cell_names, devices.cell),
            "status": Labels(STATUS_LABELS, devices.status),
            **{f"{axis}_m": position_m[:, index] for index, axis in enumerate("xyz")},
            "gain_db": channels.gain_db,
            "samples": devices.sample_counts,
            "compute_s": meter.compute_s,
            "frequency_ghz": np.where(computed_mask, jobs["frequency_ghz"], np.nan),
            "local_steps": np.where(computed_mask, devices.settings["local_steps"], -1),
            "spike_rate": np.where(computed_mask, jobs["spike_rate"], np.nan),
            **dict(zip(OPERATION_COLUMNS, operation_counts, strict=True)),
            **{name: meter.spent_j[activity] for name, activity in ENERGY_COLUMNS.items()},
            "control_j": meter.control_j,
            "harvest_j": meter.harvested_j,
            "battery_j": np.where(np.isfinite(meter.level_j), meter.level_j, np.nan),
            **self.device_values,
        }

    def _build_event_columns(self) -> dict[str, Any]:
        # The sort is stable: events of one tick stay in the order in which they happened.
        ticks, kinds, device_ids = zip(*sorted(self.events, key=itemgetter(0)), strict=True)
        return {
            "time_s": np.array([tick / TICKS_PER_S for tick in ticks]),
            "round": np.full(len(ticks), self.number),
            "kind": kinds,
            "device": np.array(device_ids),
        }


def _validate_columns(table: str, values: Mapping[str, Any], declared: Mapping[str, Any]) -> None:
    if unknown := values.keys() - declared.keys():
        raise KeyError(f"{table} has no recordable column {min(unknown)!r}")
