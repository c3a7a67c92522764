"""The same networks and training without netsim: on Norse's LIFBoxCell, or on SpikingJelly.

`training.py` runs this in a fresh process for each measurement. Both libraries use their fastest
form: only the neurons loop over time, and every other layer takes all steps as one batch.
"""

import argparse
import copy
import json
import time
import warnings

import torch
from torch import Tensor, nn

TIME_STEPS, LEAK = 10, 0.95


class NorseLIF(nn.Module):
    """LIFBoxCell in a time loop, over inputs of shape (steps · batch, …)."""

    def __init__(self) -> None:
        super().__init__()
        from norse.torch import LIFBoxCell, LIFBoxParameters

        rate, height = torch.tensor(1 - LEAK), torch.tensor(1.0)
        self.cell = LIFBoxCell(
            LIFBoxParameters(tau_mem_inv=rate, method="triangle", alpha=height), dt=1.0
        )

    def forward(self, currents: Tensor) -> Tensor:
        state, outputs = None, []
        for current in (currents / (1 - LEAK)).chunk(TIME_STEPS):  # the cell scales its input down
            spikes, state = self.cell(current, state)
            outputs.append(spikes)
        return torch.cat(outputs)


class SpikingJellyLIF(nn.Module):
    """SpikingJelly's multi-step LIFNode. Its piecewise quadratic is the triangle surrogate."""

    def __init__(self) -> None:
        super().__init__()
        from spikingjelly.activation_based import neuron, surrogate

        self.node = neuron.LIFNode(
            tau=1 / (1 - LEAK),
            decay_input=False,
            surrogate_function=surrogate.PiecewiseQuadratic(1.0),
            step_mode="m",
        )

    def forward(self, currents: Tensor) -> Tensor:
        spikes = self.node(currents.unflatten(0, (TIME_STEPS, -1))).flatten(0, 1)
        self.node.reset()
        return spikes


def convert_to_spiking(model: nn.Module, options: argparse.Namespace) -> nn.Module:
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.ReLU):
            model.set_submodule(
                path, NorseLIF() if options.library == "norse" else SpikingJellyLIF()
            )
    model.to(options.device)
    return model.to(memory_format=torch.channels_last) if options.channels_last else model


def compute_logits(model: nn.Module, images: Tensor, options: argparse.Namespace) -> Tensor:
    images = images.to(options.device)
    spikes = (
        (torch.rand(TIME_STEPS, *images.shape, device=images.device) < images).flatten(0, 1).float()
    )
    with torch.autocast(options.device, torch.bfloat16, enabled=options.precision == "bfloat16"):
        return model(spikes).float().unflatten(0, (TIME_STEPS, -1)).mean(0)


def take_sgd_step(
    model: nn.Module, optimizer: torch.optim.SGD, batch: tuple[Tensor, Tensor], options
) -> None:
    optimizer.zero_grad()
    labels = batch[1].to(options.device)
    nn.functional.cross_entropy(compute_logits(model, batch[0], options), labels).backward()
    optimizer.step()


def benchmark_resnet(options: argparse.Namespace) -> dict[str, float]:
    """Time SGD steps on one model, with a uint8 data set of CIFAR-10's size in memory."""
    from torchvision.models import resnet18

    model = convert_to_spiking(resnet18(num_classes=10), options)
    images = torch.randint(256, (options.images, 3, 32, 32), dtype=torch.uint8)
    labels = torch.randint(10, (options.images,))
    optimizer, times_s = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(2 + options.count):
        start_s = time.perf_counter()
        indices = torch.randint(options.images, (options.batch,))
        take_sgd_step(model, optimizer, (images[indices] / 255, labels[indices]), options)
        if options.device == "cuda":
            torch.cuda.synchronize()
        times_s.append(time.perf_counter() - start_s)
    return {"step_s": sum(times_s[2:]) / options.count}


def benchmark_fedavg(options: argparse.Namespace) -> dict[str, float]:
    """The training of circle_120m: 20 devices, 5 steps on 32 digits, and a test every round."""
    from sklearn.datasets import load_digits

    from netsim.core.rng import create_rng  # only for the same test images

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    train, test = torch.tensor(create_rng(0, "digits").permutation(len(labels))).split(1437)
    layers = []
    for in_channels, out_channels in ((1, 16), (16, 32)):
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(), nn.MaxPool2d(2)]
    model = convert_to_spiking(nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10)), options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(options.count):
        start_s = time.perf_counter()
        global_state = copy.deepcopy(model.train().state_dict())
        mean = {name: 0.0 for name, value in global_state.items() if value.is_floating_point()}
        for partition in train.tensor_split(20):
            model.load_state_dict(global_state)
            for _ in range(5):
                indices = partition[torch.randperm(len(partition))[:32]]
                take_sgd_step(model, optimizer, (images[indices], labels[indices]), options)
            local_state = model.state_dict()
            mean = {
                name: mean[name] + len(partition) / len(train) * local_state[name] for name in mean
            }
        model.load_state_dict(global_state | mean)
        with torch.no_grad():
            is_correct = (
                compute_logits(model.eval(), images[test], options).argmax(1) == labels[test]
            )
    return {"accuracy": is_correct.float().mean().item(), "round_s": time.perf_counter() - start_s}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["resnet", "fedavg"])
    parser.add_argument("--count", type=int, required=True, help="timed steps, or rounds")
    parser.add_argument("--library", choices=["norse", "spikingjelly"], default="norse")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for resnet")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--images", type=int, default=60_000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(1)
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    print(
        json.dumps(
            {"resnet": benchmark_resnet, "fedavg": benchmark_fedavg}[arguments.workload](arguments)
        )
    )
