"""A CUDA stream on which functions are captured as graphs and then replayed.

On a CPU, where Triton interprets the kernels, every call runs eagerly.
"""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def copy_to_device(source: Tensor, device: torch.device, target: Tensor | None = None) -> Tensor:
    """Copy `source` to `target` or to a new tensor, without waiting for the current stream."""
    if device.type == "cuda" and source.is_cpu:
        source = source.pin_memory()
    target = torch.empty_like(source, device=device) if target is None else target
    return target.copy_(source, non_blocking=True)


class GraphStream:
    """A stream with its own memory pool and random generator, so that several run at once."""

    def __init__(self, device: torch.device, uses_graphs: bool) -> None:
        self.device, self.uses_graphs = device, uses_graphs and supports_graphs(device)
        self._backend = torch.get_device_module(device)
        self._stream = self._backend.Stream()
        self._generator = torch.Generator(device)
        self._pool = torch.cuda.graph_pool_handle() if self.uses_graphs else None
        self._inputs: dict[Hashable, list[Tensor]] = {}
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def activate(self) -> AbstractContextManager[Any]:
        """Return a context in which this is the current stream."""
        return self._backend.stream(self._stream)

    def fork(self) -> None:
        """Order this stream's next work after the current stream's."""
        self._stream.wait_stream(self._backend.current_stream())

    def join(self) -> None:
        """Order the current stream's next work after this stream's."""
        self._backend.current_stream().wait_stream(self._stream)

    def seed_generators(self, seed: int) -> None:
        """Seed this stream's generator and torch's CPU generator, for layers such as dropout."""
        self._generator.manual_seed(seed)
        torch.default_generator.manual_seed(seed)

    def run_function(
        self, key: Hashable, function: Callable[..., None], arguments: Sequence[Tensor]
    ) -> None:
        """Call `function` with copies of `arguments` on the device. This stream must be active.

        The first call with a `key` is eager, and compiles kernels. The second captures a graph,
        which it and all later calls replay. Both forms launch the same kernels.
        """
        targets = self._inputs.get(key)
        inputs = [
            copy_to_device(source, self.device, targets[index] if targets else None)
            for index, source in enumerate(arguments)
        ]
        if targets is None or not self.uses_graphs:
            with self._use_generator():
                function(*inputs)
            self._inputs[key] = inputs
            return
        if key not in self._graphs:
            self._graphs[key] = self._capture_graph(function, inputs)
        self._graphs[key].replay()

    def _capture_graph(self, function: Callable[..., None], inputs: list[Tensor]) -> Any:
        """Unlike `torch.cuda.graph`, leave the current stream as it is if the capture fails."""
        torch.cuda.empty_cache()  # the eager call's memory is outside the pool
        graph, collects_garbage = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # destroying another graph would invalidate the capture
        try:
            with self._use_generator():
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    function(*inputs)
                finally:
                    graph.capture_end()
        finally:
            if collects_garbage:
                gc.enable()
        return graph

    @contextmanager
    def _use_generator(self) -> Iterator[None]:
        """Graphs that shared the default generator would race on its offset in GPU memory."""
        if self.device.type != "cuda":
            yield
            return
        default = torch.cuda.default_generators[torch.cuda.current_device()]
        previous = default.graphsafe_get_state()
        default.graphsafe_set_state(self._generator)
        try:
            yield
        finally:
            default.graphsafe_set_state(previous)
