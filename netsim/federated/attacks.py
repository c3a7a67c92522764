"""The attack protocol, the built-in attacks, and their assignment to device groups."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from netsim.config import Scenario
from netsim.core.registry import Component
from netsim.core.vectors import Vector, sample_normal
from netsim.errors import InputError

KEY = "devices.attack"


class HonestUpdates:
    """The payloads that honest devices have trained and not yet uploaded.

    If there are none, the attacker's own payload stands in for them.
    """

    def __init__(self, payloads: Iterable[Vector], count: int) -> None:
        self._payloads, self.count = payloads, count

    @cached_property
    def mean(self) -> Vector:
        """The unweighted mean of each value. Do not modify it."""
        return sum(self._payloads) / self.count

    @cached_property
    def std(self) -> Vector:
        """The sample standard deviation of each value. Do not modify it."""
        squared_sum = sum((payload - self.mean) ** 2 for payload in self._payloads)
        return array_namespace(self.mean).sqrt(squared_sum / max(self.count - 1, 1))


class Attack:
    """Replaces a device's payload after training. It may be a function `f(payload, honest, rng)`.

    Attributes
    ----------
    reads_honest_updates : bool
        Whether `craft_payload` reads `honest`. Such an attack is rejected with [privacy].
    """

    reads_honest_updates = True

    def craft_payload(
        self, payload: Vector, honest: HonestUpdates, rng: np.random.Generator
    ) -> Vector:
        """Return the vector to send in place of `payload`, the device's vectors concatenated.

        `honest.mean` and `honest.std` are vectors of the same length, over the honest devices.
        """
        return payload

    def map_labels(self, class_count: int) -> NDArray[np.int64] | None:
        """Return the label (classes,) that replaces each training label, or None."""
        return None


class SignFlip(Attack):
    """Sends −`scale` times the honest mean."""

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = float(scale)

    def craft_payload(
        self, payload: Vector, honest: HonestUpdates, rng: np.random.Generator
    ) -> Vector:
        return -self.scale * honest.mean


class LittleIsEnough(Attack):
    """Sends the honest mean plus `scale` standard deviations."""

    def __init__(self, scale: float = 1.5) -> None:
        self.scale = float(scale)

    def craft_payload(
        self, payload: Vector, honest: HonestUpdates, rng: np.random.Generator
    ) -> Vector:
        return honest.mean + self.scale * honest.std


class GaussianAttack(Attack):
    """Sends independent normal values with standard deviation `scale`."""

    reads_honest_updates = False

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = float(scale)

    def craft_payload(
        self, payload: Vector, honest: HonestUpdates, rng: np.random.Generator
    ) -> Vector:
        return self.scale * sample_normal(rng, len(payload), payload)


class LabelFlip(Attack):
    """Trains with label y replaced by classes − 1 − y."""

    reads_honest_updates = False

    def map_labels(self, class_count: int) -> NDArray[np.int64]:
        return np.arange(class_count - 1, -1, -1)


class Adversary:
    """The attack of each device group, and `honest_mask` (K,)."""

    def __init__(self, scenario: Scenario) -> None:
        groups = scenario.devices.list_groups()
        self.attacks = {
            index: Component(KEY, config.attack, config.attack_options)
            for index, (_, count, config) in enumerate(groups)
            if config.attack and count
        }
        self.group = np.repeat(np.arange(len(groups)), [count for _, count, _ in groups])
        self.honest_mask = ~np.isin(self.group, list(self.attacks))
        if scenario.privacy.clip_norm is None:
            return
        for attack in self.attacks.values():
            if attack.get_attribute("reads_honest_updates") is not False:
                raise InputError(
                    f"{KEY} = {attack.name} reads the honest devices' updates, which no ε of "
                    "privacy.clip_norm covers. Use gaussian, label-flip, or a class with "
                    "reads_honest_updates = False."
                )
        if not self.honest_mask.any():
            raise InputError(f"privacy.clip_norm protects no device: all of them have a {KEY}")

    def get_attack(self, device: int) -> Component | None:
        return self.attacks.get(int(self.group[device]))

    def get_label_map(self, device: int, class_count: int) -> NDArray[np.int64] | None:
        attack = self.get_attack(device)
        if attack is None or (map_labels := attack.get_attribute("map_labels")) is None:
            return None
        with attack.wrap_errors():
            if (labels := map_labels(class_count)) is None:
                return None
            labels = np.asarray(labels)
        if labels.shape != (class_count,) or not np.isin(labels, np.arange(class_count)).all():
            raise InputError(
                f"{KEY}: map_labels() of {attack.name} returned {labels!r:.100}; expected "
                f"{class_count} integers from 0 to {class_count - 1}"
            )
        return labels.astype(np.int64)
