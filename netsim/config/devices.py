"""The section [devices], its groups, and hardware profiles."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from netsim.config.base import Choice, InputPath, Section, define_key
from netsim.config.radio import DECIBELS, Point

MAX_DEVICES = 1_000_000
DEFAULT_GROUP = "default"  # of the devices that are in no named group
PROFILES = (
    "mobile-cpu",
    "mobile-gpu",
    "microcontroller",
    "accelerator",
    "neuromorphic",
    "ideal-dvfs",
)
WATTS: dict[str, Any] = {"ge": 0, "le": 1e9}
CurveValue = Annotated[float, Field(strict=True, ge=0, le=1e9)]
Latitude = Annotated[float, Field(ge=-90, le=90)]
Longitude = Annotated[float, Field(ge=-180, le=180)]
TraceColumn = Literal["device", "time", "x_m", "y_m", "z_m", "latitude", "longitude"]


class DeviceConfig(Section):
    """The keys that a group of devices can override."""

    center_m: Point = define_key(
        (120.0, 20.0, 0.0), "Center of the disc in which the devices are placed."
    )
    radius_m: float = define_key(20.0, "Radius of that disc.", ge=0, le=1e7)
    speed_mps: float = define_key(
        0.0, "Speed, or mean speed under Gauss–Markov mobility. 0: static.", ge=0, le=1e4
    )
    max_power_dbm: float = define_key(23.0, "Limit on the total radiated power.", **DECIBELS)
    amplifier_efficiency: float = define_key(
        0.35, "Ratio of radiated to consumed amplifier power.", ge=1e-6, le=1
    )
    circuit_power_w: float = define_key(0.1, "Additional power while transmitting.", **WATTS)
    rx_power_w: float = define_key(0.15, "Power while receiving.", **WATTS)
    idle_power_w: float = define_key(0.01, "Power while idle.", **WATTS)
    battery_j: float | None = define_key(
        None, "Battery capacity, fully charged at the start. Unset: unlimited.", gt=0
    )
    harvest_w: float = define_key(0.0, "Harvested power, which charges the battery.", **WATTS)
    restart_fraction: float = define_key(
        0.2,
        "Fraction of battery_j that a depleted device must harvest before it restarts.",
        gt=0,
        le=1,
    )
    hardware: Annotated[str, Choice(*PROFILES, suffix=".toml")] = define_key(
        "mobile-cpu", "The hardware profile."
    )
    frequency_ghz: Annotated[float | Literal["deadline"] | None, Choice("deadline")] = define_key(
        None,
        "Clock frequency. deadline: that of least energy that meets the deadline. Unset: nominal.",
    )
    slowdown: float = define_key(
        0.0, "Compute time is multiplied by 1 + an exponential sample with this mean.", ge=0, le=1e6
    )
    mean_online_s: float | None = define_key(
        None, "Mean duration of an online period. Unset: always online.", ge=1e-3, le=1e9
    )
    mean_offline_s: float = define_key(60.0, "Mean duration of an offline period.", ge=1e-3, le=1e9)
    local_steps: int | None = define_key(
        None, "Optimizer steps per round. Unset: as in [training].", ge=1, le=1_000_000
    )
    bits: int | None = define_key(
        None, "Digital uplinks: bits per value. Unset: uplink.bits.", ge=1, le=32
    )
    attack: Annotated[str | None, Choice.from_registry("devices.attack")] = define_key(
        None, "How these devices corrupt their updates. Unset: they are honest."
    )
    attack_options: dict[str, Any] = define_key({}, "Keyword arguments for the attack.")


class GroupConfig(DeviceConfig):
    """A subset of the devices. It inherits from [devices] each key that it does not set."""

    count: int = define_key(
        ..., "Number of devices in the group, out of devices.count.", ge=0, le=MAX_DEVICES
    )

    @model_serializer(mode="wrap")
    def _serialize_explicit_keys(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {
            name: value for name, value in handler(self).items() if name in self.model_fields_set
        }


class DevicesConfig(DeviceConfig):
    """The devices."""

    count: int = define_key(
        20,
        "Number of devices K. With groups, the default is the sum of their counts.",
        ge=1,
        le=MAX_DEVICES,
    )
    mobility: Annotated[str, Choice("random-waypoint", "gauss-markov")] = define_key(
        "random-waypoint", "Mobility model of devices with speed_mps > 0, inside their disc."
    )
    velocity_memory_s: float = define_key(
        10.0, "Gauss–Markov: time constant of the velocity.", ge=1e-2
    )
    positions_file: InputPath = define_key(
        None, "CSV or Parquet file of positions or trajectories, which replace discs and mobility."
    )
    trace_columns: dict[TraceColumn, str] = define_key(
        {}, "The positions file's name for device, time, x_m, y_m, z_m, latitude or longitude."
    )
    trace_start_time: float | str | None = define_key(
        None,
        "The file's timestamp at which the run starts, in seconds or as an ISO 8601 string. "
        "Unset: its first, or 0 for a time_s column that starts within an hour.",
        union_mode="left_to_right",
    )
    trace_origin_deg: tuple[Latitude, Longitude] | None = define_key(
        None, "Latitude and longitude of x = y = 0. Unset: the center of the file's positions."
    )
    offline_outside_trace: bool = define_key(
        False, "A device is offline before the first and after the last point of its path."
    )
    groups: dict[str, GroupConfig] = define_key(
        {}, "Device groups by name. Devices are numbered in this order."
    )

    def list_groups(self) -> list[tuple[str, int, DeviceConfig]]:
        """Return each group's name, device count and configuration, with inherited keys filled in.

        The remaining devices form the last group, "default".
        """
        groups: list[tuple[str, int, DeviceConfig]] = []
        for name, group in self.groups.items():
            explicit_values = {key: getattr(group, key) for key in group.model_fields_set}
            groups.append((name, group.count, self.model_copy(update=explicit_values)))
        remaining_count = self.count - sum(group.count for group in self.groups.values())
        return [*groups, (DEFAULT_GROUP, remaining_count, self)] if remaining_count else groups

    @model_validator(mode="after")
    def _validate_groups(self) -> Self:
        total = sum(group.count for group in self.groups.values())
        if DEFAULT_GROUP in self.groups:
            raise ValueError("devices.groups.default: the name is reserved for ungrouped devices")
        if total and total <= MAX_DEVICES and "count" not in self.model_fields_set:
            object.__setattr__(self, "count", total)
        if total > self.count:
            raise ValueError(f"devices.groups hold {total} devices; devices.count is {self.count}")
        return self


class HardwareProfile(Section):
    """A processor. Energies are those at the nominal frequency."""

    kind: Annotated[str, Choice("dense", "event-driven")] = define_key(
        "dense", "dense: executes every MAC. event-driven: one accumulate per spike and synapse."
    )
    source: str = define_key("", "Source of the figures.")
    nominal_ghz: float = define_key(..., "Frequency at which the energies apply.", ge=1e-9, le=1e9)
    min_ghz: float | None = define_key(None, "Minimum frequency. Unset: nominal_ghz / 10.", ge=1e-9)
    max_ghz: float | None = define_key(
        None, "Maximum frequency. Unset: nominal_ghz.", ge=1e-9, le=1e9
    )
    voltage_curve: tuple[tuple[CurveValue, CurveValue], ...] | None = define_key(
        None,
        "Core voltage as [GHz, volts] points up to max_ghz: linear between them, and constant "
        "below the first. Unset: as a Cortex-A76, 0.675 V up to half of max_ghz and 1 V at "
        "max_ghz.",
        min_length=1,
        max_length=100,
    )
    macs_per_cycle: float = define_key(..., "Multiply-accumulates (MACs) per cycle.", ge=1e-9)
    accumulates_per_cycle: float | None = define_key(None, "Unset: macs_per_cycle.", ge=1e-9)
    neuron_updates_per_cycle: float | None = define_key(None, "Unset: macs_per_cycle.", ge=1e-9)
    mac_pj: float = define_key(..., "Energy per MAC.", ge=0, le=1e12)
    accumulate_pj: float | None = define_key(
        None, "Energy per accumulate. Unset: mac_pj.", ge=0, le=1e12
    )
    neuron_update_pj: float | None = define_key(
        None, "Energy per neuron update. Unset: mac_pj.", ge=0, le=1e12
    )
    memory_pj_per_byte: float = define_key(0.0, "Energy per byte of memory traffic.", ge=0, le=1e12)
    static_power_w: float = define_key(
        0.0, "Power while computing, independent of frequency.", **WATTS
    )

    @property
    def range_ghz(self) -> tuple[float, float]:
        return self.min_ghz or self.nominal_ghz / 10, self.max_ghz or self.nominal_ghz

    @property
    def operating_points(self) -> tuple[tuple[float, float], ...]:
        """`voltage_curve`, or its default."""
        max_ghz = self.range_ghz[1]
        return self.voltage_curve or ((max_ghz / 2, 0.675), (max_ghz, 1.0))

    @model_validator(mode="after")
    def _validate_voltage_curve(self) -> Self:
        points, max_ghz = self.operating_points, self.range_ghz[1]
        for first, second in pairwise(points):
            if second[0] <= first[0] or second[1] < first[1]:
                raise ValueError(
                    f"voltage_curve has {list(second)} after {list(first)}; expected increasing "
                    "clocks and non-decreasing voltages"
                )
        if points[-1][0] < max_ghz:
            raise ValueError(
                f"voltage_curve ends at {points[-1][0]:g} GHz, below max_ghz = {max_ghz:g}"
            )
        if any(clock_ghz > 0 and voltage_v == 0 for clock_ghz, voltage_v in points):
            raise ValueError("voltage_curve has 0 V at a clock above 0 GHz")
        return self

    @model_validator(mode="after")
    def _validate_nominal_frequency(self) -> Self:
        if not self.range_ghz[0] <= self.nominal_ghz <= self.range_ghz[1]:
            raise ValueError(
                f"nominal_ghz = {self.nominal_ghz:g} must lie between min_ghz and max_ghz"
            )
        return self
