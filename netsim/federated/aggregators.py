"""The aggregator protocol, whose base class is the weighted mean."""

from collections.abc import Iterable

from netsim.core.records import Floats
from netsim.core.vectors import Vector, create_zeros


class Aggregator:
    """The weighted mean. A function `f(vectors, weights)` is also accepted."""

    def aggregate(self, vectors: Iterable[Vector], weights: Floats) -> Vector:
        """Combine received vectors into one of the same length.

        Parameters
        ----------
        vectors : iterable of G float32 arrays
            Iterate over it once. A digital or ideal uplink delivers each update of a cell, and
            with `aggregation.group_count` any uplink delivers the mean of each group of a cell.
            The cloud then averages the cells' results. Otherwise these are the cells' sums.
        weights : (G,) array
            Their fractions of the total weight.
        """
        total = None
        for weight, vector in zip(weights.tolist(), vectors, strict=True):
            total = create_zeros(len(vector), vector) if total is None else total
            total += weight * vector
        return total
