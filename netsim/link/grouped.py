"""Uploads that deliver several separate sums for each cell, as a robust rule needs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from netsim.core.records import Mask
from netsim.core.registry import Component
from netsim.core.rng import draw_uniform
from netsim.link.uplink import Design, Grants, GroupPlan, Plan, Request
from netsim.link.validation import ValidatingUplink


class DecodedGroupsUplink(ValidatingUplink):
    """For a scheme that decodes each update separately, where groups cost nothing.

    With `group_count` None, each device is a group of its own.
    """

    def __init__(self, component: Component, group_count: int | None) -> None:
        super().__init__(component)
        self.group_count = group_count

    def create_plans(self, requests: Sequence[Request]) -> list[Plan]:
        plans = zip(requests, super().create_plans(requests), strict=True)
        return [replace(plan, groups=self._split_plan(request, plan)) for request, plan in plans]

    def _split_plan(self, request: Request, plan: Plan) -> tuple[GroupPlan, ...]:
        groups = []
        for indices in assign_groups(request, plan.weights > 0, self.group_count):
            weight = float(plan.weights[indices].sum())
            group_plan = Plan(plan.weights[indices] / weight, plan.power_w[indices])
            groups.append(GroupPlan(indices, weight, request.only(indices), group_plan))
        return tuple(groups)


class SequentialGroupsUplink(ValidatingUplink):
    """For an analog sum: the groups send one after another, each with its own beam and powers."""

    def __init__(self, component: Component, group_count: int) -> None:
        super().__init__(component)
        self.group_count = group_count

    def create_grants(self, request: Request) -> Grants:
        rectangles, end_slot = np.zeros((4, len(request.devices)), np.int64), 0
        for indices in self._assign_groups(request):
            grants = super().create_grants(request.only(indices))
            self._require(
                grants.shared and grants.owner is None,
                "must return one shared grant, or aggregation.group_count must be unset",
            )
            first_slot = grants.first_slot + end_slot
            rectangles[:, indices] = first_slot, grants.slots, grants.first_rb, grants.rb_count
            end_slot += grants.end_slot
        first_slot, slots, first_rb, rb_count = rectangles
        return Grants(first_slot, slots, first_rb, rb_count, shared=True)

    def create_plans(self, requests: Sequence[Request]) -> list[Plan]:
        return [self._plan_groups(request) for request in requests]

    def predict_mse(self, request: Request, plan: Plan) -> float | None:
        total = 0.0
        for group in plan.groups:
            if (mse := super().predict_mse(group.update_request(request), group.plan)) is None:
                return None
            total += group.weight**2 * mse
        return total

    def _assign_groups(self, request: Request) -> list[np.ndarray]:
        return assign_groups(request, np.ones(len(request.devices), bool), self.group_count)

    def _plan_groups(self, request: Request) -> Plan:
        weights, power_w = np.zeros((2, len(request.devices)))
        members, groups, start_s = self._assign_groups(request), [], 0.0
        designs: list[Design] = []
        for indices in members:
            part = request.only(indices)
            grants = super().create_grants(part)
            # Perfect CSI is that of the group's own slots. An estimate ages until then.
            pilot_s = part.pilot_s + start_s * (request.scenario.channel.csi == "perfect")
            budget_s = part.design_budget_s / len(members)
            part = replace(part, grants=grants, pilot_s=pilot_s, design_budget_s=budget_s)
            (plan,) = super().create_plans([part])
            designs += plan.designs
            if weight := float(request.weights[indices] @ (plan.weights > 0)):
                weights[indices], power_w[indices] = weight * plan.weights, plan.power_w
                groups.append(GroupPlan(indices, weight, part, plan, start_s))
            start_s += grants.end_slot * request.grid.slot_s
        total = sum(group.weight for group in groups) or 1.0
        groups = [replace(group, weight=group.weight / total) for group in groups]
        errors = [
            g.weight**2 * g.plan.mse_designed for g in groups if g.plan.mse_designed is not None
        ]
        return Plan(
            weights=weights / total,
            power_w=power_w,
            designs=tuple(designs),
            mse_designed=sum(errors) if errors else None,
            feedback_values=max((group.plan.feedback_values for group in groups), default=0),
            feedback_messages=max((group.plan.feedback_messages for group in groups), default=1),
            groups=tuple(groups),
        )


def list_receptions(request: Request, plan: Plan) -> list[tuple[Request, Plan]]:
    """Return the request and plan of each sum that the server receives separately."""
    groups = [(group.update_request(request), group.plan) for group in plan.groups]
    return groups or [(request, plan)]


def assign_groups(request: Request, mask: Mask, group_count: int | None) -> list[np.ndarray]:
    """Return the indices of each group: an even split of `mask` (n,), random in each round."""
    indices = np.flatnonzero(mask)
    if group_count is not None:
        seed, round_number = request.scenario.seed, request.channels.round
        draws = draw_uniform(seed, "aggregation group", round_number, request.devices[indices])
        indices = indices[np.argsort(draws)]
    count = min(group_count or len(indices), len(indices))
    return [np.sort(indices[offset::count]) for offset in range(count)]
