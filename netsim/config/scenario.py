"""The top-level scenario, and the validation that spans its sections."""

import math
from typing import Any, Self

from pydantic import Field, model_validator

from netsim.config.base import Section, define_key, suggest_nearest
from netsim.config.devices import DevicesConfig
from netsim.config.learning import DataConfig, EvaluationConfig, ModelConfig, TrainingConfig
from netsim.config.privacy import PrivacyConfig
from netsim.config.radio import (
    TR38901_MAX_GHZ,
    TR38901_MIN_SITE_HEIGHT_M,
    BackhaulConfig,
    CellConfig,
    ChannelConfig,
    ControlConfig,
    DownlinkConfig,
    Point,
    ServerConfig,
    SurfaceConfig,
    UplinkConfig,
)
from netsim.config.rounds import AggregationConfig, SchedulingConfig, StopConfig, StorageConfig
from netsim.core.plugins import is_plugin

MAX_ROUNDS = 10_000_000
MAX_CELLS = 1000
MAX_DEVICE_ANTENNAS = 64_000_000
MAX_DEVICE_ELEMENTS = 4_000_000
CLOUD = "cloud"


def _define_section(section: type[Section]) -> Any:
    return Field(default_factory=section)


class Scenario(Section):
    """The complete configuration of a run."""

    seed: int = define_key(1, "Seed of all random numbers.", ge=0, le=2**63 - 1)
    rounds: int = define_key(30, "Maximum number of rounds.", ge=1, le=MAX_ROUNDS)
    server: ServerConfig = _define_section(ServerConfig)
    devices: DevicesConfig = _define_section(DevicesConfig)
    channel: ChannelConfig = _define_section(ChannelConfig)
    uplink: UplinkConfig = _define_section(UplinkConfig)
    ris: SurfaceConfig = _define_section(SurfaceConfig)
    downlink: DownlinkConfig = _define_section(DownlinkConfig)
    control: ControlConfig = _define_section(ControlConfig)
    scheduling: SchedulingConfig = _define_section(SchedulingConfig)
    aggregation: AggregationConfig = _define_section(AggregationConfig)
    privacy: PrivacyConfig = _define_section(PrivacyConfig)
    stop: StopConfig = _define_section(StopConfig)
    cells: dict[str, CellConfig] = define_key({}, "Edge servers, by name.", max_length=MAX_CELLS)
    backhaul: BackhaulConfig = _define_section(BackhaulConfig)
    data: DataConfig = _define_section(DataConfig)
    model: ModelConfig = _define_section(ModelConfig)
    training: TrainingConfig = _define_section(TrainingConfig)
    evaluation: EvaluationConfig = _define_section(EvaluationConfig)
    storage: StorageConfig = _define_section(StorageConfig)

    @property
    def sites(self) -> dict[str, Point]:
        """Each cell's position. Without [cells] there is one, named "main"."""
        named = {name: cell.position_m for name, cell in self.cells.items()}
        return named or {"main": self.server.position_m}

    @property
    def shares_spectrum(self) -> bool:
        """Whether there are several cells, and they use one band."""
        return self.uplink.shared_spectrum and len(self.cells) > 1

    @property
    def band_rbs(self) -> int:
        """The resource blocks of each cell's band."""
        return self.uplink.count_resource_blocks(self.channel.carrier_ghz)

    @model_validator(mode="after")
    def _validate_across_sections(self) -> Self:
        self.uplink.validate_band(self.channel.carrier_ghz)
        count = self.devices.count
        if count * self.server.antennas > MAX_DEVICE_ANTENNAS:
            raise ValueError(f"devices.count × server.antennas exceeds {MAX_DEVICE_ANTENNAS:,}")
        if self.stop.accuracy is not None and not self.training.enabled:
            raise ValueError("stop.accuracy cannot be reached with training.enabled = false")
        if self.scheduling.deadline_s is None and any(
            group.frequency_ghz == "deadline" for _, _, group in self.devices.list_groups()
        ):
            raise ValueError('devices.frequency_ghz = "deadline" requires scheduling.deadline_s')
        if self.scheduling.round_deadline_s is not None and self.aggregation.mode != "synchronous":
            raise ValueError(
                'scheduling.round_deadline_s requires aggregation.mode = "synchronous", '
                f"not {self.aggregation.mode!r}"
            )
        allocator = self.scheduling.allocator
        if allocator == "min-energy" and self.scheduling.round_deadline_s is None:
            raise ValueError(
                'scheduling.allocator = "min-energy" requires scheduling.round_deadline_s'
            )
        if self.scheduling.has_optimal_allocator:
            if self.aggregation.mode != "synchronous":
                raise ValueError(
                    f'the allocator {allocator} requires aggregation.mode = "synchronous"'
                )
            if self.uplink.shared_spectrum and len(self.cells) > 1:
                raise ValueError(
                    f'scheduling.allocator = "{allocator}" does not model uplink.shared_spectrum'
                )
        policy = self.scheduling.policy
        if self.privacy.clip_norm is not None and policy in ("largest-update", "oort"):
            raise ValueError(
                f"scheduling.policy = {policy} ranks devices by their update's norm or their loss, "
                "which privacy.clip_norm keeps from the server"
            )
        if policy not in ("all", "largest-update") and not is_plugin(policy):
            count = min(count, self.scheduling.devices_per_round)
        if self.aggregation.mode == "buffered" and self.aggregation.buffer_size > count:
            raise ValueError(
                f"aggregation.buffer_size is {self.aggregation.buffer_size}, but devices.count and "
                f"scheduling.devices_per_round limit the concurrency to {count}"
            )
        return self

    @model_validator(mode="after")
    def _validate_radio_features(self) -> Self:
        height_m = min(position_m[2] for position_m in self.sites.values())
        if self.channel.model in TR38901_MAX_GHZ and height_m < TR38901_MIN_SITE_HEIGHT_M:
            raise ValueError(
                f"a server's position_m has z = {height_m:g}, but channel.model = "
                f"{self.channel.model} requires a height of at least {TR38901_MIN_SITE_HEIGHT_M} m"
            )
        for key in ("select_by_mse", "select_most_devices"):
            if self.shares_spectrum and getattr(self.uplink, key):
                raise ValueError(
                    f"uplink.{key} selects in each cell alone, so it cannot keep its target "
                    "with uplink.shared_spectrum"
                )
        if self.ris.elements and len(self.cells) > 1:
            raise ValueError(f"ris.elements requires one cell, and there are {len(self.cells)}")
        if self.ris.elements and self.channel.model in TR38901_MAX_GHZ:
            source = f"ris.elements with channel.model = {self.channel.model} requires"
            if self.channel.indoor_fraction:
                raise ValueError(
                    f"{source} channel.indoor_fraction = 0: the surface has no building loss"
                )
            if "reference_gain_db" not in self.ris.model_fields_set:
                free_space_db = -32.45 - 20 * math.log10(self.channel.carrier_ghz)
                raise ValueError(
                    f"{source} ris.reference_gain_db, whose default ignores the carrier. "
                    f"Free space has {free_space_db:.1f} dB."
                )
        if self.ris.elements * self.devices.count > MAX_DEVICE_ELEMENTS:
            raise ValueError(f"devices.count × ris.elements exceeds {MAX_DEVICE_ELEMENTS:,}")
        return self

    @model_validator(mode="after")
    def _validate_backhaul_nodes(self) -> Self:
        nodes = [*self.sites, *self.backhaul.routers, CLOUD]
        if len(set(nodes)) < len(nodes):
            raise ValueError(
                f"cells and backhaul.routers need distinct names, other than {CLOUD!r}"
            )
        for name, link in self.backhaul.links.items():
            for endpoint in link.between:
                if endpoint not in nodes:
                    raise ValueError(
                        f"backhaul.links.{name}.between: {endpoint!r} is not a cell, a router or "
                        f"{CLOUD!r}.{suggest_nearest(endpoint, nodes)}"
                    )
        return self
