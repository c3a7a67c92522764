"""Steps 1 to 8 of TR 38.901, section 7.5, from Sionna. Importing this module imports torch."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from netsim.core.records import Floats
from netsim.core.rng import create_rng

with torch.random.fork_rng():  # importing Sionna reseeds torch's global generators
    from sionna.phy import config as sionna_config
    from sionna.phy.channel import tr38901

MIN_DISTANCE_M = 10.0  # horizontal; the path loss formulas start here
MIN_HEIGHT_M = 1.5
# Table 7.5-5: the delay of each ray of the two strongest clusters, in cluster delay spreads.
SUBCLUSTER_DELAYS = np.array([0] * 8 + [1.28] * 4 + [2.56] * 4 + [1.28] * 2 + [0] * 2)
ON_CPU: dict[str, Any] = {"precision": "double", "device": "cpu"}

type Point = tuple[float, float, float]


@dataclass(frozen=True)
class Drop:
    """All that decides the links between a batch of n devices and C sites."""

    environment: str  # "UMi", "UMa" or "RMa"
    carrier_hz: float
    building_loss: str
    seed: int
    batch_index: int
    batch_size: int  # at least n. A fixed size keeps a device's draws independent of n.
    positions: bytes  # (n, 3) float64, in meters
    indoor: bytes  # (n,) bool
    sites_m: tuple[Point, ...]


@dataclass(frozen=True)
class Rays:
    """The R rays of each link, as (n, C, R) arrays. Ray 0 is the line of sight."""

    amplitude: NDArray[np.float32]  # the squares add up to 1
    delay_s: NDArray[np.float32]
    array_sine: NDArray[np.float32]  # the y component of the direction from the server
    direction: NDArray[np.float32]  # (n, C, R, 3) from the device


@lru_cache(maxsize=4096)
def compute_gain_db(drop: Drop) -> Floats:
    """Return the mean gain (n, C): path loss, building penetration and shadow fading."""
    _, parameters = sample_large_scale(drop)
    return (10 * parameters.sf.log10() - parameters.pathloss)[: len(drop.indoor), :, 0].numpy()


@lru_cache(maxsize=64)
def compute_rays(drop: Drop) -> Rays:
    """Return the clusters' rays, with the line of sight weighted by the K-factor."""
    scenario, parameters = sample_large_scale(drop)
    generator = tr38901.RaysGenerator(scenario)
    generator.topology_updated_callback()
    rays = generator(parameters)

    def to_links(tensor: torch.Tensor) -> NDArray:
        return tensor[: len(drop.indoor), :, 0].numpy()

    def join(direct: NDArray, scattered: NDArray) -> Floats:
        scattered = np.broadcast_to(scattered, to_links(rays.aoa).shape)
        return np.dstack([direct, scattered.reshape(*direct.shape, -1)])

    # Sionna's angles are the downlink's: they depart from the server, and arrive at the device.
    aod, zod, aoa, zoa = (
        join(np.radians(to_links(getattr(scenario, f"los_{name}"))), to_links(getattr(rays, name)))
        for name in ("aod", "zod", "aoa", "zoa")
    )
    k_factor, power = to_links(parameters.k_factor * scenario.los), to_links(rays.powers)
    is_strong = np.zeros(power.shape, bool)
    np.put_along_axis(is_strong, to_links(rays.strongest_cluster_indices), True, axis=-1)
    spread_s = 1e-9 * to_links(scenario.get_param("cDS"))[..., None] * is_strong
    delay_s = to_links(rays.delays)[..., None] + spread_s[..., None] * SUBCLUSTER_DELAYS
    ray_power = join(k_factor, power[..., None] / len(SUBCLUSTER_DELAYS)) / (
        1 + k_factor[..., None]
    )
    direction = np.stack([np.sin(zoa) * np.cos(aoa), np.sin(zoa) * np.sin(aoa), np.cos(zoa)], -1)
    columns = np.sqrt(ray_power), join(0 * k_factor, delay_s), np.sin(zod) * np.sin(aod), direction
    return Rays(*(column.astype(np.float32) for column in columns))


def sample_large_scale(drop: Drop) -> tuple[Any, Any]:
    """Seed Sionna's generator from `drop`, and return its scenario and large-scale parameters.

    Each device is one example of Sionna's batch. As users of one example they would be correlated
    in space, at a cost that is cubic in their number.
    """
    position_m = np.resize(np.frombuffer(drop.positions), (drop.batch_size, 1, 3))
    position_m[..., 2] = np.maximum(position_m[..., 2], MIN_HEIGHT_M)
    indoor_mask = np.resize(np.frombuffer(drop.indoor, bool), (drop.batch_size, 1))
    offset_m = np.array(drop.sites_m) - position_m  # (batch, C, 3)
    heading = np.arctan2(offset_m[..., 1], offset_m[..., 0])
    distance_m = np.maximum(np.hypot(offset_m[..., 0], offset_m[..., 1]), MIN_DISTANCE_M)
    offset_m[..., 0], offset_m[..., 1] = distance_m * np.cos(heading), distance_m * np.sin(heading)

    antenna = tr38901.Antenna("single", "V", "omni", drop.carrier_hz, **ON_CPU)
    is_rural = drop.environment == "RMa"
    scenario = getattr(tr38901, f"{drop.environment}Scenario")(
        carrier_frequency=drop.carrier_hz,
        ut_array=antenna,
        bs_array=antenna,
        direction="downlink",
        **({} if is_rural else {"o2i_model": drop.building_loss}),
        **ON_CPU,
    )
    seed = create_rng(drop.seed, "tr38901", 0, drop.batch_index).integers(2**63)
    sionna_config.torch_rng("cpu").manual_seed(int(seed))
    zeros, indoor = torch.tensor(0 * position_m), torch.tensor(indoor_mask)
    scenario.set_topology(
        ut_loc=torch.tensor(position_m),
        bs_loc=torch.tensor(position_m + offset_m),
        ut_orientations=zeros,
        bs_orientations=torch.tensor(0 * offset_m),
        ut_velocities=zeros,
        in_state=indoor,
        **({"in_car": torch.zeros_like(indoor)} if is_rural else {}),
    )
    generator = tr38901.LSPGenerator(scenario)
    generator.topology_updated_callback()
    return scenario, generator()
