"""Ordering of users' device labels."""

import re
from collections.abc import Iterable
from numbers import Real


def sort_labels[T](labels: Iterable[T]) -> list[T]:
    """Sort numbers by value, then strings with their digits read as numbers: car2, car10."""

    def get_sort_key(label: T) -> tuple:
        if isinstance(label, Real):
            return 0, label
        parts = re.split(r"([0-9]{1,100})", str(label))
        return 1, [int(part) if index % 2 else part for index, part in enumerate(parts)], str(label)

    return sorted(labels, key=get_sort_key)
