"""Updates between local training and their upload, and each device's algorithm state."""

import math
from collections.abc import Iterator, MutableMapping, Sequence

from array_api_compat import array_namespace

from netsim.core.records import ClientUpdate, DeviceIds, Floats, Mask
from netsim.core.vectors import Vector, convert_like, create_zeros, make_read_only
from netsim.storage.vector_store import VectorStore

# Checkpoint keys.
PAYLOAD, BUFFERS, UPLINK_MEMORY = "update", "statistics", "memory"
STATE_PREFIX, PENDING_PREFIX = "state:", "pending:"


class UpdateStore:
    """Vectors stay in memory up to the store's budget, and spill to disk beyond it."""

    def __init__(
        self, store: VectorStore, upload_names: Sequence[str], state_names: Sequence[str]
    ) -> None:
        self.upload_names = upload_names
        self.payloads, self.buffers = store.get_namespace(PAYLOAD), store.get_namespace(BUFFERS)
        self.uplink_memory: MutableMapping[int, Vector] = store.get_namespace(UPLINK_MEMORY)
        self.state = {name: store.get_namespace(STATE_PREFIX + name) for name in state_names}
        self.pending_state = {
            name: store.get_namespace(PENDING_PREFIX + name) for name in state_names
        }

    def flatten(self, update: ClientUpdate) -> Vector:
        """Return the payload as the one vector that the uplink carries."""
        vectors = [update.vectors[name] for name in self.upload_names]
        return vectors[0] if len(vectors) == 1 else array_namespace(*vectors).concat(vectors)

    def unflatten(self, payload: Vector) -> dict[str, Vector]:
        size = len(payload) // len(self.upload_names)
        return {
            name: payload[i * size : (i + 1) * size] for i, name in enumerate(self.upload_names)
        }

    def put(self, update: ClientUpdate, payload: Vector) -> None:
        self.payloads[update.device], self.buffers[update.device] = payload, update.buffers
        for name, vector in update.state.items():
            self.pending_state[name][update.device] = vector

    def get_state(self, device: int, like: Vector) -> dict[str, Vector]:
        """Return the device's committed algorithm state, with zeros where it has none."""
        stored = {name: vectors.get(device) for name, vectors in self.state.items()}
        return {
            name: make_read_only(
                create_zeros(len(like), like) if vector is None else convert_like(vector, like)
            )
            for name, vector in stored.items()
        }

    def commit_state(self, device_ids: DeviceIds, fractions: Floats) -> None:
        """Move each device's state by its fraction (n,) of the way to its pending state."""
        for name, pending in self.pending_state.items():
            for device, fraction in zip(device_ids.tolist(), fractions.tolist(), strict=True):
                if (vector := pending.pop(device, None)) is None:
                    continue
                if not math.isclose(fraction, 1):
                    vector = fraction * vector
                    if (previous := self.state[name].get(device)) is not None:
                        vector += (1 - fraction) * convert_like(previous, vector)
                self.state[name][device] = vector

    def retain(self, busy_mask: Mask) -> None:
        """Delete the updates of the devices outside `busy_mask` (K,)."""
        for vectors in (self.payloads, self.buffers, *self.pending_state.values()):
            for device in [device for device in vectors if not busy_mask[device]]:
                del vectors[device]

    def get_vector_sizes(self, parameter_count: int, buffer_count: int) -> dict[str, int]:
        """Return the length of each kind of stored vector, by checkpoint key."""
        prefixes = (STATE_PREFIX, PENDING_PREFIX)
        sizes = {prefix + name: parameter_count for name in self.state for prefix in prefixes}
        payload_size = parameter_count * len(self.upload_names)
        return sizes | {PAYLOAD: payload_size, UPLINK_MEMORY: payload_size, BUFFERS: buffer_count}


class PayloadSequence:
    """The read-only payloads of some devices, loaded one at a time. Zero outside `sending_mask`."""

    def __init__(
        self, store: UpdateStore, device_ids: DeviceIds, sending_mask: Mask, like: Vector
    ) -> None:
        self.store, self.like = store, like
        self.device_ids, self.sending_mask = device_ids, sending_mask

    def __iter__(self) -> Iterator[Vector]:
        like, size = self.like, len(self.like) * len(self.store.upload_names)
        zeros = array_namespace(like).broadcast_to(create_zeros(1, like), (size,))
        for device, sends in zip(self.device_ids.tolist(), self.sending_mask, strict=True):
            yield (
                make_read_only(convert_like(self.store.payloads[device], like)) if sends else zeros
            )
