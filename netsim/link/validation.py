"""Calls the scenario's uplink scheme, and rejects results that the radio cannot realize."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace

from netsim.core.registry import Component
from netsim.core.vectors import Vector, convert_like, to_numpy
from netsim.errors import InputError
from netsim.link.coordination import attach_interferers
from netsim.link.grid import MAX_SLOTS
from netsim.link.schemes import Uplink
from netsim.link.uplink import Grants, Plan, Request, Transmission


class ValidatingUplink:
    def __init__(self, component: Component) -> None:
        self.component = component
        self._require(isinstance(self.scheme, Uplink), "must subclass netsim.Uplink")

    @property
    def scheme(self) -> Uplink:
        return self.component.instance

    def copy(self) -> Self:
        """Return a copy whose calls leave the state of this one's scheme unchanged."""
        duplicate = copy.copy(self)
        duplicate.component = self.component.copy()
        return duplicate

    def create_grants(self, request: Request) -> Grants:
        with self.component.wrap_errors():
            grants = self.scheme.grants(request)
            rows = np.array([grants.first_slot, grants.slots, grants.first_rb, grants.rb_count])
            owner = None if grants.owner is None else np.asarray(grants.owner, np.intp)
        count = len(request.devices)
        self._require(
            owner is None or np.array_equal(np.unique(owner), np.arange(count)),
            f"grants() must give each of the {count} devices at least one rectangle",
        )
        shape = (4, count if owner is None else len(owner))
        self._require(
            rows.shape == shape and rows.dtype.kind in "iu" and rows.min() >= 0,
            f"grants() must return four arrays of {shape[1]} non-negative integers",
        )
        first_slot, slots, first_rb, rb_count = rows
        self._require(
            rb_count.min() > 0 and (first_rb + rb_count).max() <= request.grid.rbs,
            f"grants() must stay within the {request.grid.rbs} resource blocks",
        )
        grants = Grants(
            first_slot,
            slots,
            first_rb,
            rb_count,
            grants.shared,
            owner,
            grants.min_gain,
            grants.group,
        )
        if grants.shared:
            self._require((rows == rows[:, :1]).all(), "grants() returned unequal shared grants")
        elif grants.end_slot < MAX_SLOTS:  # longer grants saturate, and are never used
            merged = self._merge_groups(grants, request.scenario.server.antennas)
            self._require(not _has_overlap(merged), "grants() overlaps two rectangles")
        return grants

    def _merge_groups(self, grants: Grants, antennas: int) -> Grants:
        """Return the longest rectangle of each group."""
        if (group := grants.group) is None:
            return grants
        self._require(
            np.shape(group) == grants.slots.shape and (np.diff(grants.owners) == 1).all(),
            "grants() with groups must have one rectangle and one group for each device, in order",
        )
        _, index, counts = np.unique(group, return_inverse=True, return_counts=True)
        longest = np.lexsort((grants.slots, index))[np.cumsum(counts) - 1]
        rows = np.array([grants.first_slot, grants.first_rb, grants.rb_count])
        self._require(
            counts.max() <= antennas and (rows == rows[:, longest[index]]).all(),
            f"grants() must give a group at most {antennas} devices, with one start and one band",
        )
        first_slot, first_rb, rb_count = rows[:, longest]
        return Grants(first_slot, grants.slots[longest], first_rb, rb_count)

    def create_plans(self, requests: Sequence[Request]) -> list[Plan]:
        for request in requests:  # raises RunError for an upload beyond the clock's range
            request.grid.slots_to_ticks(request.grants.end_slot if request.grants else 0)
        with self.component.wrap_errors():
            plans = list(zip(requests, self.scheme.plan_cells(requests), strict=True))
        validated = [self._validate_plan(request, plan) for request, plan in plans]
        if requests[0].scenario.shares_spectrum and self.scheme.designs_beams:
            return attach_interferers(requests, validated)
        return validated

    def anticipate_interference(self, requests: Sequence[Request]) -> list[Request]:
        with self.component.wrap_errors():
            return self.scheme.anticipate_interference(requests, self.create_grants)

    def predict_mse(self, request: Request, plan: Plan) -> float | None:
        with self.component.wrap_errors():
            mse = self.scheme.predict(request, plan)
            return None if mse is None else float(mse)

    def receive(self, request: Request, plan: Plan, sent: Transmission) -> Vector:
        like = sent.exact
        if not self.component.is_builtin:
            sent = replace(sent, updates=_HostUpdates(sent.updates), exact=to_numpy(like))
            sent = replace(sent, interfering_updates=_HostUpdates(sent.interfering_updates))
        xp = array_namespace(sent.exact)
        with self.component.wrap_errors():
            estimate = xp.asarray(self.scheme.receive(request, plan, sent))
        self._require(
            estimate.shape == like.shape and xp.isdtype(estimate.dtype, "real floating"),
            f"receive() returned {estimate.shape} of {estimate.dtype}; "
            f"expected {tuple(like.shape)} floats",
        )
        return convert_like(xp.astype(estimate, xp.float32, copy=False), like)

    def _validate_plan(self, request: Request, plan: Plan) -> Plan:
        with self.component.wrap_errors():
            weights, power_w = np.asarray(plan.weights, float), np.asarray(plan.power_w, float)
        self._require(
            weights.shape == power_w.shape == request.devices.shape,
            f"plan() returned weights of shape {weights.shape} and powers of shape "
            f"{power_w.shape}; expected {request.devices.shape}",
        )
        lowest, total = weights.min(), weights.sum()
        self._require(
            lowest >= 0 and (total == 0 or abs(total - 1) <= 1e-5),
            f"plan() returned weights with min={lowest:g} and sum={total:g}; "
            "expected min >= 0 and sum == 1",
        )
        self._require(
            ((power_w >= 0) & (power_w <= request.max_power_w * (1 + 1e-9))).all(),
            "plan() must return powers between 0 and request.max_power_w",
        )
        with self.component.wrap_errors():
            plan = replace(plan, weights=weights, power_w=power_w)
            return self.scheme.complete_plan(request, plan)

    def _require(self, condition: Any, message: str) -> None:
        if not condition:
            raise InputError(f"{self.component.key}: {self.component.name} {message}")


class _HostUpdates:
    """A re-iterable view of updates as NumPy arrays."""

    def __init__(self, updates: Iterable[Vector]) -> None:
        self.updates = updates

    def __iter__(self) -> Iterator[Vector]:
        return map(to_numpy, self.updates)


def _has_overlap(grants: Grants) -> bool:
    """Whether two rectangles share a cell of the grid, or a device and a slot."""
    # Rectangles that share a resource block share the first block of one of them.
    starts = np.unique(grants.first_rb)
    low, high = np.searchsorted(starts, [grants.first_rb, grants.first_rb + grants.rb_count])
    index = np.repeat(np.arange(len(low)), high - low)
    resource = np.arange(len(index)) - np.repeat(np.cumsum(high - low) - high, high - low)
    index, resource = np.append(index, np.arange(len(low))), np.append(resource, -1 - grants.owners)
    index, resource = index[grants.slots[index] > 0], resource[grants.slots[index] > 0]
    order = np.lexsort((grants.first_slot[index], resource))
    index, resource = index[order], resource[order]
    intersects = np.diff(grants.first_slot[index]) < grants.slots[index[:-1]]
    return bool((intersects & (np.diff(resource) == 0)).any())
