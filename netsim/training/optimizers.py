"""The optimizer of local training.

It calls the functional API of `torch.optim`. The optimizer classes do the same arithmetic, but
import `torch._dynamo`, which takes almost as long as importing torch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from netsim.config.learning import TrainingConfig


class LocalOptimizer:
    """SGD, Adam or AdamW for one local training. Its state starts at zero.

    Parameters
    ----------
    parameters
        The tensors to update in place.
    config
        Gives the method, the momentum and the weight decay.
    learning_rate
        A number, or a scalar tensor.
    **options
        Passed to torch, such as ``fused=True``.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        config: TrainingConfig,
        learning_rate: float | Tensor,
        **options: Any,
    ) -> None:
        self.parameters, self.config, self.learning_rate = parameters, config, learning_rate
        self.options: dict[str, Any] = {"foreach": False} | options
        self.momentum_buffers: dict[int, Tensor | None] = {}
        self.adam_state: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # both moments, step count

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None]) -> None:
        """Apply one gradient per parameter. A parameter whose gradient is None does not change."""
        used = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        if self.config.optimizer == "sgd":
            self._apply_sgd(used)
        else:
            self._apply_adam(used)

    def _apply_adam(self, used: dict[int, Tensor]) -> None:
        for index in used.keys() - self.adam_state.keys():
            parameter = self.parameters[index]
            # Only the fused form keeps its step count on the device.
            step = torch.zeros((), device=parameter.device if self.options.get("fused") else "cpu")
            self.adam_state[index] = torch.zeros_like(parameter), torch.zeros_like(parameter), step
        means, squares, steps = ([self.adam_state[index][i] for index in used] for i in range(3))
        adam(
            [self.parameters[index] for index in used],
            list(used.values()),
            means,
            squares,
            [],
            steps,
            lr=self.learning_rate,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=self.config.weight_decay,
            decoupled_weight_decay=self.config.optimizer == "adamw",
            amsgrad=False,
            maximize=False,
            **self.options,
        )

    def _apply_sgd(self, used: dict[int, Tensor]) -> None:
        momentum_buffers = [self.momentum_buffers.get(index) for index in used]
        sgd(
            [self.parameters[index] for index in used],
            list(used.values()),
            momentum_buffers,
            lr=self.learning_rate,  # type: ignore[arg-type]
            momentum=self.config.momentum,
            weight_decay=self.config.weight_decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
            **self.options,
        )
        self.momentum_buffers.update(zip(used, momentum_buffers, strict=True))

    def zero_state(self) -> None:
        """Restart in place, which keeps the addresses that a CUDA graph holds."""
        state = [buffer for buffer in self.momentum_buffers.values() if buffer is not None]
        state += [tensor for tensors in self.adam_state.values() for tensor in tensors]
        if state:
            torch._foreach_zero_(state)


def compute_gradients(
    loss: Tensor,
    parameters: Sequence[Tensor],
    proximal_mu: float,
    global_parameters: Sequence[Tensor],
    offsets: Sequence[Tensor],
) -> list[Tensor | None]:
    """Return the gradients of `loss`, plus FedProx's term and `offsets` unless they are empty."""
    gradients: list[Tensor | None] = list(torch.autograd.grad(loss, parameters, allow_unused=True))
    with torch.no_grad():
        for index, gradient in enumerate(gradients):
            if gradient is not None and global_parameters:
                drift = parameters[index] - global_parameters[index]
                gradient = gradient.add(drift, alpha=proximal_mu)
            if offsets:  # also for a parameter that this batch did not use
                gradient = offsets[index].clone() if gradient is None else gradient + offsets[index]
            gradients[index] = gradient
    return gradients
