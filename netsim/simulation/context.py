"""One round's clock, channels and recorder."""

from collections.abc import Callable, Generator, Iterable
from typing import Any

import numpy as np
import simpy

from netsim.channel.channels import Channels
from netsim.core.records import DeviceIds, Mask
from netsim.core.units import NEVER, ticks_to_seconds
from netsim.simulation.recorder import RoundRecorder

type Process[T] = Generator[simpy.Event, Any, T]


class RoundContext:
    """Each round has its own SimPy environment, so a resumed run takes the same path."""

    def __init__(
        self,
        start_tick: int,
        channels: Channels,
        coverage_mask: Mask,
        deadline_tick: int = NEVER,
        now: int | None = None,
    ) -> None:
        """`deadline_tick` bounds the upload. A prediction starts at `now`, within its round."""
        self.number, self.start_tick, self.deadline_tick = channels.round, start_tick, deadline_tick
        self.channels, self.coverage_mask = channels, coverage_mask
        self.max_design_s = np.inf  # for each cell, if there is no deadline
        self.env = simpy.Environment(start_tick if now is None else now)
        self.recorder = RoundRecorder(self.number, len(coverage_mask))

    @property
    def now(self) -> int:
        return int(self.env.now)

    @property
    def now_s(self) -> float:
        return ticks_to_seconds(self.now)

    def log_event(self, kind: str, device_ids: DeviceIds | int = -1) -> None:
        """Record an event now: for each of `device_ids`, or by default for the server."""
        self.recorder.log_event(kind, self.now, device_ids)

    def measure[T](self, phase: str, process: Process[T]) -> Process[T]:
        """Run `process`, and add its duration to the column `<phase>_s`."""
        start_tick = self.now
        result = yield from process
        self.recorder.phase_ticks[phase] += self.now - start_tick
        return result

    def split_by_cell(self, device_ids: DeviceIds) -> dict[int, DeviceIds]:
        cells = self.channels.cell[device_ids]
        return {c: device_ids[cells == c] for c in np.flatnonzero(np.bincount(cells)).tolist()}

    def run_in_cells(
        self, create_process: Callable[[DeviceIds], Process[None]], device_ids: DeviceIds
    ) -> Process[None]:
        """Run a process for each cell's part of `device_ids`, until the last one finishes."""
        yield from self.wait_for_cells(map(create_process, self.split_by_cell(device_ids).values()))

    def wait_for_cells(self, processes: Iterable[Process[None]]) -> Process[None]:
        """Run the cells' reliable transfers: at once in separate bands, and in turn in one band."""
        if self.channels.propagation.scenario.shares_spectrum:
            for process in processes:
                yield from process
        else:
            yield from self.wait_for_all(processes)

    def wait_for_all(self, processes: Iterable[Process[None]]) -> Process[None]:
        yield self.env.all_of([self.env.process(process) for process in processes])

    def run[T](self, process: Process[T]) -> T:
        """Advance the clock until `process` returns, and past all other events of that tick."""
        try:
            result: Any = self.env.run(self.env.process(process))
        except BaseException as error:
            # SimPy raises a copy of an error for each process that it passes, without its notes.
            while type(error.__cause__) is type(error) and error.__cause__.args == error.args:
                error = error.__cause__
            raise error from error.__cause__
        while self.env.peek() == self.env.now:
            self.env.step()
        return result
