"""The round from the selection on. Start reading here."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from netsim.core.records import DeviceIds, Mask
from netsim.federated.scheduler_state import Reports
from netsim.federated.scheduling import Admission
from netsim.simulation.components import Components
from netsim.simulation.context import Process, RoundContext
from netsim.simulation.phases.aggregation import AggregationPhase, RoundOutcome
from netsim.simulation.phases.backhaul import BackhaulPhase
from netsim.simulation.phases.design import DesignPhase
from netsim.simulation.phases.signaling import SignalingPhase
from netsim.simulation.phases.surface import SurfacePhase
from netsim.simulation.phases.training import LocalTrainingPhase
from netsim.simulation.phases.transfers import Transfers
from netsim.simulation.phases.upload import UploadPhase
from netsim.simulation.reuse.operations import MemoizedAggregationPhase, MemoizedClients


def run_round_phases(
    context: RoundContext,
    phases: Phases,
    selected_ids: DeviceIds,
    admit: Callable[[Reports], Admission],
    find_cutoff_tick: Callable[[], int],
) -> Process[RoundOutcome]:
    """Broadcast → train → report → admit → design → upload → update."""
    measure, signaling, training = context.measure, phases.signaling, phases.training

    yield from measure("backhaul", phases.backhaul.send_model(selected_ids))
    yield from measure("downlink", signaling.broadcast(selected_ids, training.start_jobs))
    ready_ids = yield from measure("compute", training.wait(selected_ids, find_cutoff_tick))

    reports = yield from measure("control", signaling.collect_reports(ready_ids))
    admission = admit(reports)

    requests = yield from phases.surface.configure(
        phases.design.create_requests(reports, admission)
    )
    uploads = yield from measure("design", phases.design.plan_uploads(requests, admission))
    yield from measure("control", phases.upload.send_feedback(uploads))
    uploads = yield from measure("uplink", phases.upload.transmit(uploads))

    yield from measure("backhaul", phases.backhaul.collect_sums(u.request.cell for u in uploads))
    return phases.aggregation.update_model(uploads, admission)


@dataclass(frozen=True)
class Phases:
    backhaul: BackhaulPhase
    signaling: SignalingPhase
    training: LocalTrainingPhase
    surface: SurfacePhase
    design: DesignPhase
    upload: UploadPhase
    aggregation: AggregationPhase


def build_phases(parts: Components, context: RoundContext, samples_slowdown: bool = True) -> Phases:
    """Give each phase the components that it needs."""
    scenario, radio, devices, timer = parts.scenario, parts.radio, parts.devices, parts.timer
    state, sizes, transfers = parts.scheduler_state, parts.sizes, Transfers(context, radio, devices)
    eligible_ids = np.flatnonzero(compute_eligible_mask(parts, context))
    clients = MemoizedClients(parts.clients, parts.memoizer) if parts.server else parts.clients
    signaling = SignalingPhase(
        *(context, radio, devices, transfers, state),
        *(sizes.broadcast_bits, sizes.report_bits, parts.progress.model_version),
    )
    design = DesignPhase(
        *(context, radio, devices, transfers, parts.uplink, parts.beamformer),
        *(sizes.payload_values, state.correlation, timer),
    )
    return Phases(
        BackhaulPhase(context, parts.to_cells, parts.to_cloud, scenario.aggregation.edge_rounds),
        signaling,
        LocalTrainingPhase(
            *(context, scenario, devices, clients, parts.progress, timer),
            *(eligible_ids, samples_slowdown),
        ),
        SurfacePhase(context, parts.surface, signaling, design),
        design,
        UploadPhase(context, transfers, parts.uplink.scheme.allocation_fields),
        MemoizedAggregationPhase(
            *(context, scenario, devices, state, parts.uplink, parts.store, parts.server, timer),
            memoizer=parts.memoizer,
        ),
    )


def compute_eligible_mask(parts: Components, context: RoundContext) -> Mask:
    """Return (K,) the devices that have data, and are in coverage or may yet move into it."""
    may_enter_mask = context.channels.motion.mobile_mask & parts.radio.potential_coverage_mask
    return (parts.devices.sample_counts > 0) & (context.coverage_mask | may_enter_mask)
