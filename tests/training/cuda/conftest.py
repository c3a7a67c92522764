"""These tests run on a GPU if there is one. Otherwise Triton interprets the kernels on the CPU."""

import importlib.util

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

if importlib.util.find_spec("triton") is None:  # torch brings it on Linux only
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class EmulatedGraph(TorchDispatchMode):
    """`torch.cuda.CUDAGraph` for the CPU. A capture has no effect, and fails if it reads a value.

    A replay runs the captured operations on the captured tensors, and none of the model's Python.
    """

    active = None
    replay_count = 0

    def capture_begin(self, pool, capture_error_mode):
        self.calls, self.snapshots, self.rng_state = [], [], torch.get_rng_state()
        EmulatedGraph.active = self.__enter__()

    def capture_end(self):
        EmulatedGraph.active = self.__exit__(None, None, None)
        for storage, contents in reversed(self.snapshots):
            storage.copy_(contents)
        torch.set_rng_state(self.rng_state)

    def record_call(self, function, args, kwargs):
        inputs = [v.untyped_storage() for v in tree_leaves([args, kwargs]) if torch.is_tensor(v)]
        self.snapshots += [(storage, storage.clone()) for storage in inputs]
        result = function(*args, **kwargs)
        self.calls.append((function, args, kwargs, result))
        return result

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if function.is_view:
            return function(*args, **(kwargs or {}))
        return self.record_call(function, args, kwargs or {})

    @torch.no_grad()
    def replay(self):
        EmulatedGraph.replay_count += 1
        for function, args, kwargs, outputs in self.calls:
            results = tree_leaves(function(*args, **kwargs))
            for output, result in zip(tree_leaves(outputs), results, strict=True):
                if torch.is_tensor(output) and output is not result:
                    output.data.copy_(result)


@pytest.fixture
def emulated_graphs(monkeypatch):
    """Without a GPU, capture and replay `EmulatedGraph`s wherever a GPU would use graphs."""
    if torch.cuda.is_available():
        yield
        return
    from triton.runtime.interpreter import InterpretedFunction

    from netsim.training.kernels.cuda import graphs

    def run_kernel(*args, run=InterpretedFunction.run, **kwargs):
        if EmulatedGraph.active is None:
            return run(*args, **kwargs)
        with _disable_current_modes():
            return EmulatedGraph.active.record_call(run, args, kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", run_kernel)
    monkeypatch.setattr(graphs, "supports_graphs", lambda device: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", EmulatedGraph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(EmulatedGraph, "replay_count", 0)
    yield
    assert EmulatedGraph.replay_count > 0
