"""Constraint generation: search over a subset of the devices, and add those that a beam violates.

Few of many devices ever bind. Dropping constraints can only lower the optimum, so every lower bound
for the subset holds for the full problem. A beam is accepted only once it serves all devices.
"""

import numpy as np
from numpy.typing import NDArray

from netsim.beamforming.jit import RealArray
from netsim.beamforming.linalg import allocate_matrix, matvec

# Up to this many devices, a pass over all of them costs less than maintaining a subset.
_MAX_FULL_SIZE = 256


class WorkingSet:
    """The `rows` (2k, d) and `min_response` (k,) of a growing subset, with stable indices."""

    def __init__(self, rows: RealArray, min_response: RealArray) -> None:
        self._all_rows, self._all_min_response = rows, min_response
        self.rows, self.min_response = rows, min_response
        size = max(_MAX_FULL_SIZE, 4 * rows.shape[1])
        self.is_complete = len(min_response) <= size
        if not self.is_complete:
            self._is_member = np.zeros(len(min_response), np.bool_)
            self._responses = np.empty(len(rows))
            self.rows, self.min_response = rows[:0], min_response[:0]
            self._add_devices(np.argpartition(-min_response, size // 4)[: size // 4])

    def add_violated(self, point: RealArray) -> bool:
        """Add the devices that `point` (d,) serves worst, if worse than every member.

        Returns whether any were added. If not, `point` has the same value on the full problem.
        """
        if self.is_complete:
            return False
        matvec(self._all_rows, point, self._responses)
        margins = np.abs(self._responses.view(np.complex128)) / self._all_min_response
        violated = np.flatnonzero(margins < margins[self._is_member].min())
        if not len(violated):
            return False
        # The batch grows with the subset, so that the number of passes stays small.
        count = max(len(point) // 2, len(self.min_response) // 16)
        if len(violated) > count:
            violated = violated[np.argpartition(margins[violated], count)[:count]]
        self._add_devices(violated)
        return True

    def _add_devices(self, indices: NDArray[np.intp]) -> None:
        indices = np.sort(indices)
        self._is_member[indices] = True
        d = self.rows.shape[1]
        added_rows = self._all_rows.reshape(-1, 2, d)[indices].reshape(-1, d)
        rows = allocate_matrix(len(self.rows) + len(added_rows), d)
        self.rows = np.concatenate([self.rows, added_rows], out=rows)
        self.min_response = np.concatenate([self.min_response, self._all_min_response[indices]])
        self.is_complete = len(self.min_response) == len(self._all_min_response)
