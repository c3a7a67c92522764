"""The server's feedback, and the upload on the resource grid."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from netsim.core.units import ticks_to_seconds
from netsim.simulation.context import Process, RoundContext
from netsim.simulation.phases.design import Upload
from netsim.simulation.phases.transfers import Transfers


class Rectangle(NamedTuple):
    """Resource blocks that one device, or with `device` = -1 one sum, occupies for some slots."""

    start_tick: int
    end_tick: int
    cell: int
    slots: int
    first_rb: int
    rb_count: int
    device: int


@dataclass
class UploadPhase:
    context: RoundContext
    transfers: Transfers
    allocation_fields: Collection[str]  # that the uplink applies

    def send_feedback(self, uploads: list[Upload]) -> Process[None]:
        """Tell the devices their grants and transmit coefficients."""
        yield from self.context.wait_for_cells(
            self.transfers.send_downlink(upload.sender_ids, upload.feedback_ticks, True)
            for upload in uploads
        )

    def transmit(self, uploads: list[Upload]) -> Process[list[Upload]]:
        """Send all cells' updates, and return the uploads with their actual start time."""
        context, sent, rectangles = self.context, [], []
        for upload in uploads:
            feedback_s = ticks_to_seconds(upload.feedback_ticks)
            request = replace(upload.request, time_s=context.now_s, feedback_s=feedback_s)
            sent.append(replace(upload, request=request))
            grants, mask, power_w = upload.grants, upload.sending_mask, upload.plan.power_w
            self.transfers.start_uplink(request.devices, grants, power_w * mask, False)
            applied = {name: getattr(request, name)[mask] for name in self.allocation_fields}
            context.recorder.record_devices(upload.sender_ids, tx_power_w=power_w[mask], **applied)
            rectangles += self._list_rectangles(upload)
        if rectangles:
            yield context.env.timeout(self._record_rectangles(rectangles) - context.now)
        return sent

    def _list_rectangles(self, upload: Upload) -> list[Rectangle]:
        grants, request, now = upload.grants, upload.request, self.context.now
        indices = np.flatnonzero(upload.sending_mask[grants.owners] & (grants.slots > 0)).tolist()
        owner_ids = request.devices[grants.owners]
        if grants.shared:  # one row for each sum
            indices = list({grants.first_slot[i]: i for i in indices}.values())
            owner_ids = np.full_like(owner_ids, -1)
        columns = (grants.first_slot, grants.slots, grants.first_rb, grants.rb_count, owner_ids)
        to_ticks = request.grid.slots_to_ticks
        return [
            Rectangle(
                now + to_ticks(first), now + to_ticks(first + slots), request.cell, slots, *rest
            )
            for first, slots, *rest in np.column_stack(columns)[indices].tolist()
        ]

    def _record_rectangles(self, rectangles: list[Rectangle]) -> int:
        """Write their rows and events, and return the tick at which the last one ends."""
        recorder = self.context.recorder
        rectangles.sort(key=attrgetter("start_tick"))
        for rectangle in rectangles:  # in one tick, an end thus precedes the next start
            recorder.log_event("upload-start", rectangle.start_tick, rectangle.device)
            recorder.log_event("upload-end", rectangle.end_tick, rectangle.device)
            recorder.add_row(
                "blocks",
                cell=rectangle.cell,
                start_s=ticks_to_seconds(rectangle.start_tick),
                end_s=ticks_to_seconds(rectangle.end_tick),
                first_rb=rectangle.first_rb,
                rb_count=rectangle.rb_count,
                slots=rectangle.slots,
                device=rectangle.device,
            )
        return max(rectangle.end_tick for rectangle in rectangles)
