import numpy as np

CALLS = []


class Rotation:
    """Select the next device in turn, and one more at random."""

    def __init__(self):
        self.call_count = 0
        self.rng = np.random.default_rng(5)

    def select(self, view):
        CALLS.append(view.round)
        self.call_count += 1
        assert len(CALLS) == self.call_count == view.round
        first = self.call_count % 4
        return [first, (first + 1 + int(self.rng.integers(3))) % 4]
