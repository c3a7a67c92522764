"""Builds everything that outlives a round, and collects its state for checkpoints."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from netsim.channel.mobility import Mobility
from netsim.channel.placement import build_mobility
from netsim.config import Scenario
from netsim.config.profiles import load_group_profiles
from netsim.core.registry import Component
from netsim.core.state import HasState, validate_state_keys
from netsim.data.samples import DatasetSpec
from netsim.devices.table import DeviceTable
from netsim.errors import InputError
from netsim.federated.attacks import Adversary
from netsim.federated.clients import Clients, EstimatedClients, TrainingClients
from netsim.federated.hierarchy import HierarchicalServer
from netsim.federated.privacy import PrivacyAccountant, create_mechanism, validate_privacy
from netsim.federated.scheduler_state import SchedulerState
from netsim.federated.scheduling import SchedulerAdapter
from netsim.federated.server import Server
from netsim.federated.update_store import UpdateStore
from netsim.link.backhaul import Backhaul
from netsim.link.beams import Beamformer
from netsim.link.compression import count_payload_bits
from netsim.link.radio import Radio
from netsim.link.surface_design import SurfaceController
from netsim.link.validation import ValidatingUplink
from netsim.simulation.combinations import build_uplink, validate_algorithm, validate_surface
from netsim.simulation.memory import validate_memory
from netsim.simulation.progress import HostTimer, Progress
from netsim.simulation.reuse.memoizer import TrainingMemoizer
from netsim.storage.vector_store import VectorStore
from netsim.training import build_learner
from netsim.training.algorithms import ClientAlgorithm
from netsim.training.counts import ModelSummary
from netsim.training.interface import Learner

REPORT_VALUE_COUNT = 4  # μ, ν, the loss and the battery level, beside the model's buffers


@dataclass(frozen=True)
class MessageSizes:
    payload_values: int  # of one device's upload
    broadcast_bits: int
    report_bits: int


@dataclass(frozen=True)
class Components:
    """Between rounds, their state is plain data."""

    scenario: Scenario
    mobility: Mobility
    radio: Radio
    devices: DeviceTable
    scheduling: SchedulerAdapter
    scheduler_state: SchedulerState
    learner: Learner
    algorithm: Component
    transforms: list[Component]
    adversary: Adversary
    accountant: PrivacyAccountant | None  # None without privacy
    clients: Clients
    store: UpdateStore
    uplink: ValidatingUplink
    beamformer: Beamformer
    surface: SurfaceController | None  # None without a surface
    server: Server | None  # None without training
    sizes: MessageSizes
    to_cells: Backhaul
    to_cloud: Backhaul
    progress: Progress
    timer: HostTimer
    memoizer: TrainingMemoizer

    def get_pluggable(self) -> dict[str, Component]:
        """Return the built-ins and plug-ins that the scenario names, by checkpoint key."""
        scheduling, server = self.scheduling, self.server
        components = (
            *(self.radio.propagation.model.component, scheduling.scheduler, scheduling.allocator),
            *(self.algorithm, self.uplink.component, self.beamformer.component),
            self.surface.component if self.surface else None,
            *((server.aggregator, server.optimizer) if server else ()),
        )
        transforms = {f"{part.key}.{index}": part for index, part in enumerate(self.transforms)}
        attacks = {f"{part.key}.{index}": part for index, part in self.adversary.attacks.items()}
        return {part.key: part for part in components if part} | transforms | attacks

    def state_dict(self) -> dict[str, Any]:
        return {key: part.state_dict() for key, part in self._get_stateful().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        parts = self._get_stateful()
        validate_state_keys("the run", state, parts)
        for key, part in parts.items():
            part.load_state_dict(state[key])

    def copy_network_state(self) -> dict[str, Any]:
        """Return a copy of the part of `state_dict` that the start of a round can change."""
        return {
            key: {name: copy.copy(value) for name, value in part.state_dict().items()}
            for key, part in self._get_network_parts().items()
        }

    def _get_network_parts(self) -> dict[str, HasState]:
        return {
            "devices": self.devices,
            "energy": self.devices.meter,
            "availability": self.devices.availability,
            "mobility": self.mobility,
            "scheduler_state": self.scheduler_state,
        }

    def _get_stateful(self) -> dict[str, HasState]:
        parts = self._get_network_parts()
        parts["progress"], parts["host_s"] = self.progress, self.timer
        parts["reuse"] = self.memoizer
        if self.accountant:
            parts["privacy"] = self.accountant
        if self.server:
            parts["server"] = self.server
        return {**parts, **self.get_pluggable()}


def build_components(scenario: Scenario, vector_store: VectorStore) -> Components:
    """Raise InputError for a fault in a file or plug-in, if possible before importing torch."""
    validate_size = partial(validate_memory, scenario)
    validate_size(DatasetSpec((), 0, 0), ModelSummary(0))  # the network alone, before it is built
    load_group_profiles(scenario.devices)
    Backhaul(scenario, 1)
    mobility, radio = build_mobility(scenario), Radio(scenario)
    scheduling = SchedulerAdapter(scenario)
    training, aggregation = scenario.training, scenario.aggregation
    aggregator = Component("aggregation.rule", aggregation.rule, aggregation.rule_options)
    uplink, adversary = build_uplink(scenario, aggregator, scheduling), Adversary(scenario)
    beamformer = Beamformer(scenario, preload=uplink.scheme.designs_beams)
    if surface := SurfaceController.from_scenario(scenario):
        validate_surface(scenario, surface, uplink)
    algorithm = Component("training.algorithm", training.algorithm, training.algorithm_options)
    if not isinstance(client_algorithm := algorithm.instance, ClientAlgorithm):
        raise InputError(
            f"training.algorithm: {algorithm.name} must subclass netsim.ClientAlgorithm"
        )
    validate_algorithm(scenario, client_algorithm, uplink, aggregator)
    transforms = [
        Component("aggregation.transforms", name, aggregation.get_transform_options(name))
        for name in aggregation.transforms
    ]
    store = UpdateStore(vector_store, client_algorithm.upload_names, client_algorithm.state_names)

    learner = build_learner(scenario, validate_size)
    sizes = _compute_message_sizes(scenario, learner, client_algorithm)
    devices = DeviceTable(
        scenario, learner.sample_counts, learner.default_step_counts, mobility.span_s
    )
    with algorithm.wrap_errors():
        client_algorithm.prepare(scenario, devices.default_settings["local_steps"].copy())
    accountant = None
    if mechanism := create_mechanism(scenario.privacy, sizes.payload_values):
        validate_privacy(scenario, uplink.scheme, devices.event_driven_mask & adversary.honest_mask)
        accountant = PrivacyAccountant(mechanism, scenario.privacy.delta, adversary.honest_mask)
    clients: Clients = EstimatedClients(learner, moments=mechanism.moments if mechanism else None)
    server = None
    if (model := learner.get_initial_state()) is not None:
        server_type = HierarchicalServer if aggregation.edge_rounds > 1 else Server
        estimate_buffers = learner.estimate_buffers if mechanism else None
        server = server_type(scenario, model, algorithm, aggregator, estimate_buffers)
        clients = TrainingClients(
            *(scenario, learner, algorithm, transforms, server, store),
            *(devices, adversary, mechanism),
        )
    return Components(
        scenario=scenario,
        mobility=mobility,
        radio=radio,
        devices=devices,
        scheduling=scheduling,
        scheduler_state=SchedulerState(scenario),
        learner=learner,
        algorithm=algorithm,
        transforms=transforms,
        adversary=adversary,
        accountant=accountant,
        clients=clients,
        store=store,
        uplink=uplink,
        beamformer=beamformer,
        surface=surface,
        server=server,
        sizes=sizes,
        to_cells=Backhaul(scenario, sizes.broadcast_bits),
        to_cloud=Backhaul(scenario, 32 * (sizes.payload_values + learner.buffer_count)),
        progress=Progress(),
        timer=HostTimer(),
        memoizer=TrainingMemoizer(),
    )


def _compute_message_sizes(
    scenario: Scenario, learner: Learner, algorithm: ClientAlgorithm
) -> MessageSizes:
    vector_bits = count_payload_bits(learner.parameter_count, scenario.downlink.bits)
    reported_buffer_count = learner.buffer_count if scenario.privacy.clip_norm is None else 0
    return MessageSizes(
        payload_values=learner.parameter_count * len(algorithm.upload_names),
        broadcast_bits=vector_bits * (1 + len(algorithm.broadcast_names))
        + 32 * learner.buffer_count,
        report_bits=32 * (REPORT_VALUE_COUNT + reported_buffer_count),
    )
