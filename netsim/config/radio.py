"""The radio's sections: server, channel, uplink, ris, downlink, control, cells and backhaul."""

from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from netsim.config.base import Choice, Section, define_key
from netsim.core.plugins import is_plugin

Coordinate = Annotated[float, Field(ge=-1e8, le=1e8)]
Point = tuple[Coordinate, Coordinate, Coordinate]
DECIBELS: dict[str, Any] = {"ge": -300, "le": 300}
MAX_ANTENNAS = 1024
SUBCARRIERS_PER_RB = 12
# The values of uplink.power_control that design the beam too, with `solve_min_mse`'s method.
MIN_MSE_METHODS = {"min-mse": "bnb", "alternating": "alternating"}
TR38901_MAX_GHZ = {"umi": 100, "uma": 100, "rma": 30}
TR38901_MIN_GHZ = 0.5
TR38901_MIN_SITE_HEIGHT_M = 2

# Resource blocks by spacing in kHz and band in MHz: 3GPP TS 38.101-1 and -2, table 5.3.2-1.
# fmt: off
FR1_RESOURCE_BLOCKS: dict[int, dict[float, int]] = {
    15: {3: 15, 5: 25, 10: 52, 15: 79, 20: 106, 25: 133, 30: 160, 35: 188, 40: 216, 45: 242,
         50: 270},
    30: {5: 11, 10: 24, 15: 38, 20: 51, 25: 65, 30: 78, 35: 92, 40: 106, 45: 119, 50: 133, 60: 162,
         70: 189, 80: 217, 90: 245, 100: 273},
    60: {10: 11, 15: 18, 20: 24, 25: 31, 30: 38, 35: 44, 40: 51, 45: 58, 50: 65, 60: 79, 70: 93,
         80: 107, 90: 121, 100: 135, 200: 264},
}
FR2_RESOURCE_BLOCKS: dict[int, dict[float, int]] = {
    60: {50: 66, 100: 132, 200: 264},
    120: {50: 32, 100: 66, 200: 132, 400: 264},
}
FR2_MIN_GHZ = 24.25
MAX_CARRIER_RBS = 275  # TS 38.211, section 4.4.2
# fmt: on


class ServerConfig(Section):
    """The edge server. With several cells, these keys apply to each cell's server."""

    position_m: Point = define_key((0.0, 0.0, 20.0), "Position, if there are no [cells].")
    antennas: int = define_key(
        8, "Number of antennas N, in a half-wavelength linear array along y.", ge=1, le=MAX_ANTENNAS
    )
    static_power_w: float = define_key(10.0, "Constant power.", ge=0, le=1e9)
    design_power_w: float = define_key(20.0, "Additional power during beam design.", ge=0, le=1e9)
    amplifier_efficiency: float = define_key(
        0.3, "Ratio of radiated to consumed amplifier power.", ge=1e-6, le=1
    )


class ChannelConfig(Section):
    """Propagation, noise and channel state information (CSI)."""

    model: Annotated[str, Choice.from_registry("channel.model")] = define_key(
        "rician", "The channel model. umi, uma and rma are 3GPP TR 38.901, from the extra `sionna`."
    )
    options: dict[str, Any] = define_key({}, "Keyword arguments for a channel plug-in.")
    carrier_ghz: float = define_key(
        3.5,
        "Carrier frequency. It sets the Doppler shift, and selects FR1 or FR2.",
        ge=1e-3,
        le=1e3,
    )
    reference_gain_db: float = define_key(-30.0, "Path gain at 1 m.", **DECIBELS)
    path_loss_exponent: float = define_key(
        3.0, "The path gain is proportional to distance to minus this power.", ge=0, le=10
    )
    rician_k: float = define_key(
        3.0, "Linear ratio of direct to scattered power. 0: Rayleigh fading.", ge=0
    )
    shadowing_db: float = define_key(
        0.0, "Standard deviation of log-normal shadowing.", ge=0, le=30
    )
    shadowing_distance_m: float = define_key(
        20.0, "Distance at which the correlation of shadowing is 1/e.", ge=1e-3
    )
    indoor_fraction: float = define_key(
        0.0, "TR 38.901: the probability that a device is indoors.", ge=0, le=1
    )
    building_loss: Annotated[str, Choice("low", "high")] = define_key(
        "low", "umi and uma, from 6 GHz: the model of the building penetration loss."
    )
    fading: Annotated[str, Choice("round", "frozen", "block")] = define_key(
        "round",
        "One sample per round, one per run, or a process in time that is divided into blocks.",
    )
    coherence_rbs: int | None = define_key(
        None, "Block fading: resource blocks per coherence block. Unset: all.", ge=1
    )
    coherence_slots: int = define_key(
        20, "Block fading: slots per coherence block.", ge=1, le=10**9
    )
    noise_dbm: float | None = define_key(
        None,
        "Noise power over the uplink's resource blocks, for data only. Unset: thermal noise.",
        **DECIBELS,
    )
    noise_figure_db: float = define_key(
        5.0, "Noise figure, added to thermal noise on every link.", ge=0, le=100
    )
    csi: Annotated[str, Choice("perfect", "estimated")] = define_key(
        "perfect", "Whether the design uses the true channel or an estimate from pilots."
    )
    estimate_error_db: float | None = define_key(
        None,
        "Estimation error power relative to the path gain. Unset: computed from the pilots.",
        **DECIBELS,
    )
    pilots_each_block: bool = define_key(
        False, "Block fading: send pilots before each block, which costs time and energy."
    )
    phase_error_deg: float = define_key(
        0.0, "Standard deviation of a device's phase error.", ge=0, le=360
    )

    @model_validator(mode="after")
    def _validate_dependent_keys(self) -> Self:
        if self.csi == "perfect" and self.estimate_error_db is not None:
            raise ValueError('channel.estimate_error_db requires channel.csi = "estimated"')
        max_ghz = TR38901_MAX_GHZ.get(self.model)
        if max_ghz and not TR38901_MIN_GHZ <= self.carrier_ghz <= max_ghz:
            raise ValueError(
                f"channel.carrier_ghz is {self.carrier_ghz:g}, but channel.model = {self.model} "
                f"is defined from {TR38901_MIN_GHZ} to {max_ghz} GHz"
            )
        if self.options and not is_plugin(self.model):
            raise ValueError(
                f"channel.options requires a plug-in, but channel.model is {self.model}"
            )
        return self


class UplinkConfig(Section):
    """The transmission of updates. The band and numerology apply to all links."""

    scheme: Annotated[str, Choice.from_registry("uplink.scheme")] = define_key(
        "aircomp", "Over-the-air sum, an ideal link without error or cost, or a digital scheme."
    )
    options: dict[str, Any] = define_key({}, "Keyword arguments for an uplink plug-in.")
    bandwidth_mhz: float = define_key(20.0, "Bandwidth of each cell.", gt=0, le=2000)
    shared_spectrum: bool = define_key(
        False, "Whether all cells use one band, in which their uploads interfere."
    )
    subcarrier_spacing_khz: int = define_key(30, "Subcarrier spacing: 15, 30, 60 or 120.")
    carrier_count: int = define_key(
        1, "Number of equal carriers in the band, of up to 275 resource blocks each.", ge=1, le=64
    )
    resource_blocks: int | None = define_key(
        None, "Resource blocks of the uplink. Unset: the whole band.", ge=1
    )
    overhead_symbols: int = define_key(2, "Symbols without data, out of 14 per slot.", ge=0, le=13)
    beamformer: Annotated[str, Choice.from_registry("uplink.beamformer")] = define_key(
        "bnb", "AirComp: the receive beamforming method."
    )
    beamformer_options: dict[str, Any] = define_key({}, "Keyword arguments for the beamformer.")
    gap: float = define_key(
        1e-5, "Relative optimality gap at which a beam is certified.", ge=2e-8, le=10
    )
    max_nodes: int | None = define_key(
        None, "Limit on nodes or iterations per design. Unset: depends on the problem size.", ge=1
    )
    design_fixed_s: float = define_key(2e-4, "Simulated delay of each design.", ge=0, le=1e6)
    design_step_s: float | None = define_key(
        None,
        "Simulated delay per node or iteration. Unset: depends on the method and size.",
        ge=0,
        le=1e6,
    )
    power_control: Annotated[str, Choice.from_registry("uplink.power_control")] = define_key(
        "back-off",
        "AirComp: the transmit power control. min-mse and alternating also design the beam.",
    )
    truncation_gain_db: float | None = define_key(
        None,
        "truncated: the gain per antenna below which a device does not transmit. Unset: 3 dB "
        "below the median.",
        **DECIBELS,
    )
    mse_target: float | None = define_key(
        None, "Target MSE of one parameter, for back-off and device selection.", gt=0
    )
    mse_target_db: float = define_key(
        -39.0,
        "Without mse_target: target MSE over the weighted updates' power Σ p²ν².",
        **DECIBELS,
    )
    update_correlation: float = define_key(
        0.5, "AirComp: correlation between two updates, until training measures it.", ge=0, le=1
    )
    select_by_mse: bool = define_key(False, "AirComp: exclude devices until mse_target is met.")
    select_most_devices: bool = define_key(
        False, "AirComp: the largest set of devices that meets the target MSE at fixed weights."
    )
    bits: int = define_key(8, "Digital: bits per value. 32 sends unquantized floats.", ge=1, le=32)
    vote_step: float = define_key(
        0.005, "one-bit: the change of a parameter for each majority vote.", gt=0, le=1e6
    )
    top_k_fraction: float | None = define_key(
        None, "Digital: fraction of values sent, with error feedback. Unset: all.", gt=0, le=1
    )
    allocation: Annotated[str, Choice("min-max", "equal")] = define_key(
        "min-max", "OFDMA: allocate resource blocks to minimize the longest upload, or equally."
    )
    digital_power: Annotated[str, Choice("least", "full")] = define_key(
        "least", "Digital: the least power that preserves a device's airtime, or max_power_dbm."
    )
    snr_gap_db: float = define_key(
        3.0, "SNR gap to the Shannon rate, on every digital link.", ge=0, le=100
    )
    max_bits_per_symbol: float = define_key(
        7.4, "Maximum spectral efficiency of every digital link.", ge=1e-3, le=1e3
    )

    def count_resource_blocks(self, carrier_ghz: float) -> int:
        """Return the band's resource block count, interpolated linearly in NR's table."""
        tables = FR1_RESOURCE_BLOCKS, FR2_RESOURCE_BLOCKS
        table = tables[1] | tables[0] if carrier_ghz < FR2_MIN_GHZ else tables[0] | tables[1]
        width_mhz = self.bandwidth_mhz / self.carrier_count
        points = [(0.0, 0), *table[self.subcarrier_spacing_khz].items()]
        spans = (span for span in pairwise(points) if width_mhz <= span[1][0])
        (low_mhz, low), (high_mhz, high) = next(spans, (points[0], points[-1]))
        per_carrier = low + (high - low) * (width_mhz - low_mhz) / (high_mhz - low_mhz)
        return self.carrier_count * int(per_carrier + 1e-9)

    def validate_band(self, carrier_ghz: float) -> None:
        """Raise ValueError unless the band is a valid NR grid that holds `resource_blocks`."""
        rb_count, spacing = self.count_resource_blocks(carrier_ghz), self.subcarrier_spacing_khz
        band = f"uplink.bandwidth_mhz = {self.bandwidth_mhz:g} at {spacing} kHz holds"
        if rb_count < 1:
            raise ValueError(f"{band} no resource block")
        if rb_count > MAX_CARRIER_RBS * self.carrier_count:
            raise ValueError(
                f"{band} {rb_count} resource blocks, and an NR carrier at most {MAX_CARRIER_RBS}. "
                f"Raise uplink.subcarrier_spacing_khz, or set uplink.carrier_count = "
                f"{-(-rb_count // MAX_CARRIER_RBS)}."
            )
        if (self.resource_blocks or 0) > rb_count:
            raise ValueError(
                f"uplink.resource_blocks is {self.resource_blocks}, but {band} {rb_count}"
            )

    @model_validator(mode="after")
    def _validate_dependent_keys(self) -> Self:
        spacing = self.subcarrier_spacing_khz
        if spacing not in FR1_RESOURCE_BLOCKS | FR2_RESOURCE_BLOCKS:
            raise ValueError(f"uplink.subcarrier_spacing_khz is {spacing}, not 15, 30, 60 or 120")
        if self.mse_target is None and self.select_by_mse:
            raise ValueError("uplink.select_by_mse requires uplink.mse_target")
        if self.select_by_mse and self.select_most_devices:
            raise ValueError(
                "uplink.select_by_mse and uplink.select_most_devices exclude each other"
            )
        if self.power_control in MIN_MSE_METHODS and self.beamformer != "bnb":
            raise ValueError(
                f"uplink.power_control = {self.power_control} designs its own beam, so "
                f"uplink.beamformer must be bnb, not {self.beamformer}"
            )
        if self.options and not is_plugin(self.scheme):
            raise ValueError(
                f"uplink.options requires a plug-in, but uplink.scheme is {self.scheme}"
            )
        reserved = {"h", "method", "gap", "max_nodes", "seed"} & set(self.beamformer_options)
        if reserved and not is_plugin(self.beamformer):
            raise ValueError(
                f"uplink.beamformer_options.{min(reserved)} is set by netsim: "
                "see uplink.beamformer, uplink.gap, uplink.max_nodes and seed"
            )
        return self


class SurfaceConfig(Section):
    """A reconfigurable intelligent surface, which reflects the uploads of one cell."""

    elements: int = define_key(0, "Number of elements L. 0: no surface.", ge=0, le=4096)
    position_m: Point = define_key((120.0, 45.0, 5.0), "Position of its center.")
    phase_bits: int | None = define_key(
        None, "Resolution of each element's phase. Unset: continuous.", ge=1, le=16
    )
    design: Annotated[str, Choice.from_registry("ris.design")] = define_key(
        "optimized", "How the phases are set in each round: jointly with the beam, or at random."
    )
    options: dict[str, Any] = define_key({}, "Keyword arguments for a design plug-in.")
    element_power_w: float = define_key(
        0.005, "Constant power of each element, which is part of server_j.", ge=0, le=1e6
    )
    reference_gain_db: float = define_key(
        -30.0, "Path gain at 1 m, to and from an element.", **DECIBELS
    )
    path_loss_exponent: float = define_key(
        2.2, "Path loss exponent, to and from an element.", ge=0, le=10
    )
    rician_k: float = define_key(
        10.0, "Linear ratio of direct to scattered power, to and from an element.", ge=0
    )

    @model_validator(mode="after")
    def _validate_dependent_keys(self) -> Self:
        if self.options and not is_plugin(self.design):
            raise ValueError(f"ris.options requires a plug-in, but ris.design is {self.design}")
        return self


class DownlinkConfig(Section):
    """The broadcast of the model, over the whole band."""

    power_dbm: float = define_key(40.0, "The server's transmit power.", **DECIBELS)
    bits: int = define_key(
        32, "Bits per parameter. Below 32, devices receive a quantized model.", ge=1, le=32
    )
    noise_dbm: float | None = define_key(
        None, "Noise power over the band. Unset: thermal noise.", **DECIBELS
    )


class ControlConfig(Section):
    """Pilots and reports, on the uplink's resource blocks."""

    noise_dbm: float | None = define_key(
        None, "Noise power on reports. Unset: thermal noise.", **DECIBELS
    )
    pilot_noise_dbm: float | None = define_key(
        None, "Noise power on pilots. Unset: thermal noise.", **DECIBELS
    )
    min_snr_db: float = define_key(
        -10.0, "A device is out of coverage below this mean uplink or downlink SNR.", **DECIBELS
    )


class CellConfig(Section):
    """An edge server, with its own band unless `uplink.shared_spectrum` is set."""

    position_m: Point = define_key((0.0, 0.0, 20.0), "Position of the cell's server.")


class LinkConfig(Section):
    """A bidirectional backhaul link."""

    between: tuple[str, str] = define_key(..., 'Its two endpoints: cells, routers or "cloud".')
    rate_mbps: float | None = define_key(1000.0, 'Data rate. "none": unlimited.', ge=1e-6)
    delay_s: float = define_key(0.0, "Latency, added to the transfer time.", ge=0, le=1e6)
    energy_j_per_bit: float = define_key(0.0, "Energy per transferred bit.", ge=0, le=1)


class BackhaulConfig(Section):
    """The network between the cells and the cloud. Without links, it takes no time or energy."""

    routers: tuple[str, ...] = define_key((), "Names of nodes that only forward data.")
    links: dict[str, LinkConfig] = define_key({}, "The links, by name.")
