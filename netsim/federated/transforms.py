"""The update transform protocol."""

import numpy as np

from netsim.core.records import ClientUpdate


class UpdateTransform:
    """Changes an update on its device. A function `f(update, rng)` is also accepted."""

    def apply(self, update: ClientUpdate, rng: np.random.Generator) -> ClientUpdate:
        """Return the update to send. `rng` is keyed by the round, the device and the transform."""
        return update
