"""Calls the scenario's scheduler and allocator, and validates their decisions."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np

from netsim.config import Scenario
from netsim.core.records import DeviceIds, Floats
from netsim.core.registry import Component
from netsim.errors import InputError
from netsim.federated.allocation import Allocation, Allocator, Selection, validate_device_ids
from netsim.federated.forecast import Predictor
from netsim.federated.scheduler_state import Reports
from netsim.federated.schedulers import Scheduler
from netsim.federated.view import View

type Resolver = Callable[[Allocation, DeviceIds, str], Selection]


@dataclass(frozen=True)
class Admission:
    """The devices that may upload. Arrays are (K,), and 0 for the other devices."""

    weights: Floats  # not normalized
    discount: Floats  # the factor for staleness that `weights` includes


class SchedulerAdapter:
    def __init__(self, scenario: Scenario) -> None:
        config = scenario.scheduling
        self.scheduler = Component("scheduling.policy", config.policy, config.options)
        self.allocator = Component(
            "scheduling.allocator", config.allocator, config.allocator_options
        )
        if not (self._get_method("select") or self._get_method("admit")):
            raise InputError(
                f"scheduling.policy: {config.policy} has neither select(view) nor admit(view)"
            )
        components = (self.scheduler, self.allocator)
        needs_channels = any(part.get_attribute("needs_channels") for part in components)
        self.probes = needs_channels if config.probe is None else config.probe
        self._select_source = f"scheduling.policy: select of {self.scheduler.name} returned"
        self.selects = _overrides(self._get_method("select"), Scheduler.select)
        self.admits = _overrides(self._get_method("admit"), Scheduler.admit)
        self.allocates = type(self.allocator.instance) is not Allocator
        self.has_plugins = not all(part.is_builtin for part in components)
        self.selects_subset = bool(self.scheduler.get_attribute("selects_subset"))
        admits_subset = self.scheduler.get_attribute("admits_subset")
        self.admission_limit = config.devices_per_round if admits_subset else None
        if admits_subset and config.has_optimal_allocator:
            raise InputError(
                f"scheduling.allocator = {config.allocator} plans for every selected device to "
                f"upload, and scheduling.policy = {config.policy} admits only some of them"
            )

    def with_copied_allocator(self) -> Self:
        """Return an adapter whose calls leave the allocator's state unchanged."""
        duplicate = copy.copy(self)
        duplicate.allocator = self.allocator.copy()
        return duplicate

    def ask_scheduler(self, view: View) -> Allocation:
        return as_allocation(self._call("select", view), view.candidates, self._select_source)

    def select(
        self,
        candidates: DeviceIds,
        get_view: Callable[[], View],
        resolve: Resolver,
        decision: Any,
        allocator_predictor: Predictor,
    ) -> Selection:
        """Return the `decision`, or else the scheduler's, completed by the allocator."""
        get_view = cache(get_view)  # built only if a component reads it
        if decision is None:
            source = self._select_source
            allocation = self.ask_scheduler(get_view()) if self.selects else Allocation(candidates)
        else:
            source = "step() was given"
            allocation = as_allocation(decision, candidates, source)
        selection = resolve(allocation, np.asarray(allocation.devices), source)
        if not (self.allocates and len(selection.device_ids)):
            return selection
        view = replace(get_view(), predictor=allocator_predictor)
        with self.allocator.wrap_errors():
            instance = self.allocator.instance
            completed = getattr(instance, "allocate", instance)(view, allocation)
        if completed is allocation:
            return selection
        source = f"scheduling.allocator: {self.allocator.name} returned"
        if not isinstance(completed, Allocation):
            raise InputError(f"{source} {completed!r:.100}; expected a netsim.Allocation")
        completed = as_allocation(completed, candidates, source)
        return resolve(completed, np.asarray(completed.devices), source)

    def admit(self, view: View, default: Admission) -> Admission:
        """Return `default` for the devices that the scheduler admits, or its own weights."""
        source = f"scheduling.policy: admit of {self.scheduler.name} returned"
        decision = self._call("admit", view)
        has_weights = (
            isinstance(decision, tuple) and len(decision) == 2 and np.ndim(decision[0]) == 1
        )
        device_ids = validate_device_ids(
            decision[0] if has_weights else decision, view.candidates, source
        )
        weights = np.zeros_like(default.weights)
        if not has_weights:
            weights[device_ids] = default.weights[device_ids]
            return Admission(weights, default.discount)
        with self.scheduler.wrap_errors():
            values = np.asarray(decision[1], float)
        if values.shape != device_ids.shape or not np.all(np.isfinite(values) & (values >= 0)):
            raise InputError(
                f"{source} the weights {values!r:.200}; expected one for each of its "
                f"{len(device_ids)} devices, finite and not negative"
            )
        weights[device_ids] = values
        return Admission(weights, np.ones_like(weights))

    def _get_method(self, name: str) -> Any:
        instance = self.scheduler.instance
        if self.scheduler.is_function:
            return instance if name == "select" else None
        return getattr(instance, name, None)

    def _call(self, name: str, view: View) -> Any:
        if not len(view.candidates) or (method := self._get_method(name)) is None:
            return view.candidates
        with self.scheduler.wrap_errors():
            return method(view)


def _overrides(method: Any, default: Any) -> bool:
    return method is not None and getattr(method, "__func__", None) is not default


def as_allocation(decision: Any, candidates: DeviceIds, source: str) -> Allocation:
    """Return an Allocation or a list of devices as an Allocation with validated `devices`."""
    allocation = decision if isinstance(decision, Allocation) else Allocation(decision)
    return replace(allocation, devices=validate_device_ids(allocation.devices, candidates, source))


def admit_all(reports: Reports, sample_counts: np.ndarray, staleness_exponent: float) -> Admission:
    """Weight every reported update by its device's samples, discounted for staleness."""
    weights, discount = np.zeros((2, len(sample_counts)))
    discount[reports.device_ids] = (1.0 + reports.staleness) ** -staleness_exponent
    weights[reports.device_ids] = sample_counts[reports.device_ids] * discount[reports.device_ids]
    return Admission(weights, discount)
