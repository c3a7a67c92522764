"""Builds the uplink for the aggregation rule, and rejects components that cannot work together."""

from netsim.config import Scenario
from netsim.core.registry import Component
from netsim.errors import InputError
from netsim.federated.aggregators import Aggregator
from netsim.federated.robust_rules import RobustAggregator
from netsim.federated.scheduling import SchedulerAdapter
from netsim.link.grouped import DecodedGroupsUplink, SequentialGroupsUplink
from netsim.link.surface_design import SurfaceController
from netsim.link.validation import ValidatingUplink
from netsim.training.algorithms import ClientAlgorithm


def build_uplink(
    scenario: Scenario, aggregator: Component, scheduling: SchedulerAdapter
) -> ValidatingUplink:
    """Return the scenario's uplink, delivering the separate sums that `aggregator` needs."""
    config, group_count = scenario.uplink, scenario.aggregation.group_count
    uplink = ValidatingUplink(Component("uplink.scheme", config.scheme, config.options))
    is_decoded = uplink.scheme.decodes_updates
    if isinstance(rule := aggregator.instance, RobustAggregator):
        limits = {"devices.count": scenario.devices.count}
        if group_count or not is_decoded:
            limits["aggregation.group_count"] = group_count or 1
        if scheduling.selects_subset or scheduling.admission_limit:
            limits["scheduling.devices_per_round"] = scenario.scheduling.devices_per_round
        if scenario.aggregation.mode == "buffered":
            limits["aggregation.buffer_size"] = scenario.aggregation.buffer_size
        key = min(limits, key=limits.__getitem__)
        if limits[key] < rule.min_vector_count:
            raise InputError(
                f"aggregation.rule = {aggregator.name} needs at least {rule.min_vector_count} "
                f"separate vectors, and uplink.scheme = {config.scheme} would deliver "
                f"{limits[key]}. Raise {key}."
            )
    if is_decoded:
        is_mean = type(aggregator.instance) is Aggregator
        return uplink if is_mean else DecodedGroupsUplink(uplink.component, group_count)
    if config.shared_spectrum and ((group_count or 1) > 1 or not uplink.scheme.is_linear):
        raise InputError(
            "uplink.shared_spectrum models the interference between one linear sum of each cell, "
            "so it excludes one-bit, and aggregation.group_count > 1 on AirComp"
        )
    if (group_count or 1) == 1:
        return uplink
    allocator = scenario.scheduling.allocator
    if scenario.scheduling.has_optimal_allocator:
        raise InputError(
            f"scheduling.allocator = {allocator} models one analog sum for each cell, and "
            f"aggregation.group_count is {group_count}"
        )
    return SequentialGroupsUplink(uplink.component, group_count or 1)


def validate_surface(
    scenario: Scenario, surface: SurfaceController, uplink: ValidatingUplink
) -> None:
    """Raise InputError if the reflecting surface cannot work with the other components."""
    scheme, allocator = uplink.scheme, scenario.scheduling.allocator
    is_one_sum = scheme.is_linear and (scenario.aggregation.group_count or 1) == 1
    if surface.uses_csi and not (scheme.designs_beams and is_one_sum):
        raise InputError(
            f"ris.design = {scenario.ris.design} designs for AirComp's one weighted sum. With "
            f"uplink.scheme = {scenario.uplink.scheme} and aggregation.group_count = "
            f'{scenario.aggregation.group_count}, set ris.design = "random" or ris.elements = 0.'
        )
    if scenario.scheduling.has_optimal_allocator:
        raise InputError(f"scheduling.allocator = {allocator} does not model ris.elements > 0")


def validate_algorithm(
    scenario: Scenario, algorithm: ClientAlgorithm, uplink: ValidatingUplink, aggregator: Component
) -> None:
    """Raise InputError if the client algorithm cannot work with the other components."""
    name, config = f"training.algorithm = {scenario.training.algorithm}", scenario.aggregation
    if algorithm.needs_linear_sum:
        reason = f"{name} keeps a running mean of the devices' vectors, which needs their sum"
        if isinstance(aggregator.instance, RobustAggregator):
            raise InputError(f"{reason}. aggregation.rule = {config.rule} does not compute it.")
        if not uplink.scheme.is_linear:
            raise InputError(
                f"{reason}. uplink.scheme = {scenario.uplink.scheme} does not deliver it."
            )
    if scenario.training.enabled and scenario.rounds < config.edge_rounds:
        raise InputError(
            f"rounds = {scenario.rounds} is below aggregation.edge_rounds = {config.edge_rounds}, "
            "so the cloud's model, which is the one evaluated, would never be updated"
        )
    if algorithm.broadcast_names and config.edge_rounds > 1:
        raise InputError(
            f"{name} broadcasts global vectors in every round, and with aggregation.edge_rounds = "
            f"{config.edge_rounds} the cells do not reach the cloud in every round"
        )
