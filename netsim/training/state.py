"""Conversion of a model's state between torch modules, flat vectors and files."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from netsim.training.interface import ModelState, Vector


class FlatState:
    """Makes a model's trainable parameters views of `vector` (d,), so one copy sets them all."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.vector = self.parameters[0].new_empty(sum(p.numel() for p in self.parameters))
        self._layouts = [torch.empty_like(p, device="meta") for p in self.parameters]
        self._views = self.create_views(self.vector)
        self._rebind_parameters()
        # Buffers are looked up by name on each access, since a model may rebind them.
        self._buffer_shapes = get_buffer_shapes(model)
        self._local_buffers = {
            name: buffer.clone()
            for name, buffer in model.named_buffers()
            if name not in self._buffer_shapes
        }

    def create_views(self, vector: Tensor) -> list[Tensor]:
        """Return views of `vector` (d,) with the parameters' shapes and memory layouts."""
        parts = vector.split([p.numel() for p in self.parameters])
        return [
            part.as_strided(layout.shape, layout.stride())
            for part, layout in zip(parts, self._layouts, strict=True)
        ]

    @torch.no_grad()
    def write(self, state: ModelState) -> None:
        """Copy `state` into the model, and reset its integer and non-persistent buffers."""
        self._rebind_parameters()
        self.vector.copy_(as_tensor(state.parameters))
        sizes = [shape.numel() for shape in self._buffer_shapes.values()]
        parts = as_tensor(state.buffers).split(sizes)
        buffers = dict(self.model.named_buffers())
        for (name, shape), part in zip(self._buffer_shapes.items(), parts, strict=True):
            buffers[name].copy_(part.view(shape))
        for name, initial_value in self._local_buffers.items():
            buffers[name].copy_(initial_value)

    def read(self) -> ModelState:
        """Return a copy of the model's state."""
        return ModelState(self.get_parameters().copy(), self.get_buffers())

    def get_tensors(self) -> ModelState:
        """Return a view of the parameters and a copy of the buffers, on the model's device."""
        self._rebind_parameters()
        return ModelState(self.vector, self._concatenate_buffers())

    def get_parameters(self) -> NDArray[np.float32]:
        """Return the trainable parameters (d,). On the CPU the result is a view, not a copy."""
        self._rebind_parameters()
        return self.vector.cpu().numpy()

    def get_buffers(self) -> NDArray[np.float32]:
        """Return a copy of the persistent floating-point buffers (b,)."""
        return self._concatenate_buffers().cpu().numpy()

    def _concatenate_buffers(self) -> Tensor:
        buffers = dict(self.model.named_buffers())
        parts = [buffers[name].detach().reshape(-1).float() for name in self._buffer_shapes]
        return torch.cat([self.vector.new_empty(0, dtype=torch.float32), *parts])

    def _rebind_parameters(self) -> None:
        """Copy back into `vector` any parameter that the model rebound with `weight.data = …`."""
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.detach())


def get_buffer_shapes(model: nn.Module) -> dict[str, torch.Size]:
    """Return the shapes of the persistent floating-point buffers, by name."""
    persistent = model.state_dict()
    return {
        name: buffer.shape
        for name, buffer in model.named_buffers()
        if buffer.is_floating_point() and name in persistent
    }


def as_tensor(vector: Vector) -> Tensor:
    """Return `vector` as a tensor that may share its memory, and must not be modified."""
    if isinstance(vector, Tensor):
        return vector
    return torch.from_numpy(np.require(vector, np.float32, ["C", "W"]))  # torch warns if read-only


def save_model(model: nn.Module, path: Path) -> None:
    """Write the state dict as contiguous CPU tensors. The ANN baseline has the same keys."""
    tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, Tensor)
    }
    with path.open("wb") as file:  # a Python file, so that a full disk raises OSError
        torch.save(tensors, file)


def find_non_finite_tensor(model: nn.Module) -> str | None:
    """Return the name of the first tensor in the state dict that contains NaN or infinity."""
    tensors = ((name, t) for name, t in model.state_dict().items() if isinstance(t, Tensor))
    return next((name for name, tensor in tensors if not tensor.isfinite().all()), None)
