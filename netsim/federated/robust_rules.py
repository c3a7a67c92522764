"""Aggregators that tolerate a minority of arbitrary vectors.

They ignore the weights, which an attacker could inflate by overstating its sample count.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from netsim.core.records import Floats
from netsim.core.vectors import Vector, get_chunk_size, to_numpy
from netsim.federated.aggregators import Aggregator

MAX_WEISZFELD_ITERATIONS = 1000
WEISZFELD_TOLERANCE = 1e-8


class RobustAggregator(Aggregator):
    """The base class of rules that need `min_vector_count` separate vectors to have an effect."""

    min_vector_count = 3


class TrimmedMean(RobustAggregator):
    """Of each coordinate's G values, drops the ⌊fraction · G⌋ lowest and as many highest."""

    def __init__(self, fraction: float = 0.25) -> None:
        if not 0 < fraction <= 0.5:
            raise ValueError(f"fraction = {fraction}; expected over 0, and at most 0.5")
        self.fraction = fraction
        self.min_vector_count = max(3, math.ceil((1 - 1e-9) / fraction))

    def aggregate(self, vectors: Iterable[Vector], weights: Floats) -> Vector:
        rows = list(vectors)
        xp, count = array_namespace(*rows[:1]), len(rows)
        trim_count = min(int(self.fraction * count + 1e-9), (count - 1) // 2)
        kept = slice(trim_count, count - trim_count)
        chunks = (xp.sort(chunk, axis=1, stable=False) for chunk in _iter_chunks(rows))
        return xp.concat([xp.mean(chunk[:, kept], axis=1) for chunk in chunks])


class Median(TrimmedMean):
    """The median of each coordinate."""

    def __init__(self) -> None:
        super().__init__(0.5)


class Krum(RobustAggregator):
    """Averages the `selected_count` vectors that are closest to their G − f − 2 nearest neighbors.

    f is `attacker_count`, at most the ⌊(G − 3) / 2⌋ that Krum tolerates, which is the default.
    """

    def __init__(self, attacker_count: int | None = None, selected_count: int = 1) -> None:
        if attacker_count is not None and not (type(attacker_count) is int and attacker_count >= 0):
            raise ValueError(f"attacker_count = {attacker_count}; expected an integer from 0")
        if not (type(selected_count) is int and selected_count >= 1):
            raise ValueError(f"selected_count = {selected_count}; expected an integer from 1")
        self.attacker_count, self.selected_count = attacker_count, selected_count

    def aggregate(self, vectors: Iterable[Vector], weights: Floats) -> Vector:
        rows = list(vectors)
        attacker_count = max((len(rows) - 3) // 2, 0)
        if self.attacker_count is not None:
            attacker_count = min(attacker_count, self.attacker_count)
        distances = np.sort(_compute_squared_distances(rows), axis=1)  # the first is to itself
        scores = distances[:, 1 : max(len(rows) - attacker_count - 1, 2)].sum(axis=1)
        selected = np.argsort(scores, kind="stable")[: self.selected_count]
        mean_weights = np.full(len(selected), 1 / len(selected))
        return super().aggregate([rows[index] for index in selected], mean_weights)


class GeometricMedian(RobustAggregator):
    """The point with the least sum of distances to the vectors, by Weiszfeld's iteration."""

    def aggregate(self, vectors: Iterable[Vector], weights: Floats) -> Vector:
        rows = list(vectors)
        distances = _compute_squared_distances(rows)
        # The iterate is a convex combination of the rows, so their distances are all that it needs.
        floor = max(1e-14 * float(np.median(distances)), 1e-300)
        coefficients = np.full(len(rows), 1 / len(rows))
        for _ in range(MAX_WEISZFELD_ITERATIONS):
            mean_distances = distances @ coefficients
            inverse = np.maximum(mean_distances - coefficients @ mean_distances / 2, floor) ** -0.5
            previous, coefficients = coefficients, inverse / inverse.sum()
            if np.allclose(coefficients, previous, rtol=WEISZFELD_TOLERANCE, atol=0):
                break
        return super().aggregate(rows, coefficients)


def _iter_chunks(rows: Sequence[Vector]) -> Iterator[Any]:
    """Yield (c, G) arrays of consecutive coordinates, so that no copy of all rows is made."""
    xp, size = array_namespace(rows[0]), max(4 * get_chunk_size(rows[0]) // len(rows), 1)
    for start in range(0, len(rows[0]), size):
        yield xp.stack([row[start : start + size] for row in rows], axis=1)


def _compute_squared_distances(rows: Sequence[Vector]) -> Floats:
    """Return (G, G) from the Gram matrix, which is accumulated in float64."""
    xp, gram = array_namespace(rows[0]), np.zeros((len(rows), len(rows)))
    for chunk in _iter_chunks(rows):
        values = xp.astype(chunk, xp.float64)
        gram += to_numpy(values.T @ values)
    norms = np.diag(gram)
    return np.maximum(norms[:, None] + norms - 2 * gram, 0)
