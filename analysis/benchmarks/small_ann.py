"""Host time of federated LeNet training, beside the same FedAvg as a bare PyTorch loop.

    python analysis/benchmarks/small_ann.py [--quick]

Each of 100 devices takes five steps on batches of 64 random 28 × 28 images. The loop has no radio,
tables or operation counts, and uses its fastest thread count and memory layout. Both sides are
timed after one warm-up round, without evaluation. Run it on an idle machine.
"""

import copy
import itertools
import os
import sys
import time

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import netsim
from netsim.training.execution import keep_freed_memory

BATCH_SIZE, STEP_COUNT, SAMPLES_PER_DEVICE = 64, 5, 320
SGD_OPTIONS = {"momentum": 0.9, "weight_decay": 1e-5}


def build_lenet(input_shape: tuple[int, ...] = (1, 28, 28), classes: int = 10) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(input_shape[0], 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)),
    )


def time_loop_step(
    images: Tensor, labels: Tensor, round_count: int, threads: int, layout: torch.memory_format
) -> float:
    torch.set_num_threads(threads)
    model, times_s = build_lenet().to(memory_format=layout), []
    partitions = torch.arange(len(labels)).split(SAMPLES_PER_DEVICE)
    for _ in range(1 + round_count):
        start_s, global_state = time.perf_counter(), copy.deepcopy(model.state_dict())
        mean = {name: torch.zeros_like(value) for name, value in global_state.items()}
        for partition in partitions:
            model.load_state_dict(global_state)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01, **SGD_OPTIONS)
            for indices in partition[torch.randperm(len(partition))].split(BATCH_SIZE):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[indices]), labels[indices]).backward()
                optimizer.step()
            for name, value in model.state_dict().items():
                mean[name].add_(value, alpha=1 / len(partitions))
        model.load_state_dict(mean)
        times_s.append(time.perf_counter() - start_s)
    return sum(times_s[1:]) / (round_count * len(partitions) * STEP_COUNT)


def time_netsim_step(images: Tensor, labels: Tensor, round_count: int) -> float:
    device_count = len(labels) // SAMPLES_PER_DEVICE
    overrides = {
        "rounds": 2 + round_count,  # the last round evaluates, and is not run
        "devices.count": device_count,
        "data.dataset": (TensorDataset(images, labels), TensorDataset(images[:9], labels[:9])),
        "model": {"name": build_lenet, "spiking": False},
        "training": {"batch_size": BATCH_SIZE, "local_steps": STEP_COUNT, "device": "cpu"},
        **{f"training.{key}": value for key, value in SGD_OPTIONS.items()},
        "training.learning_rate": 0.01,
        "uplink.scheme": "ideal",
        "evaluation.every_rounds": 1000,
    }
    with netsim.Simulation(None, overrides=overrides) as simulation:
        simulation.step()
        start_s = time.perf_counter()
        for _ in range(round_count):
            simulation.step()
        return (time.perf_counter() - start_s) / (round_count * device_count * STEP_COUNT)


def main() -> None:
    device_count, round_count = (2, 1) if "--quick" in sys.argv else (100, 2)
    keep_freed_memory()  # netsim's allocator setting, for the loop too
    images = torch.rand(device_count * SAMPLES_PER_DEVICE, 1, 28, 28)
    labels = torch.randint(10, (len(images),))
    netsim_s = time_netsim_step(images, labels, round_count)
    tenth = slice(SAMPLES_PER_DEVICE * max(1, device_count // 10))
    threads, layout = min(
        itertools.product(
            {1, os.process_cpu_count()}, (torch.contiguous_format, torch.channels_last)
        ),
        key=lambda variant: time_loop_step(images[tenth], labels[tenth], round_count, *variant),
    )
    loop_s = time_loop_step(images, labels, round_count, threads, layout)
    print("| LeNet, batch 64 | Step | Speed-up |\n|---|---:|---:|")
    print(f"| PyTorch loop, {threads} threads, {layout} | {1e3 * loop_s:.2f} ms | |")
    print(f"| netsim | {1e3 * netsim_s:.2f} ms | {loop_s / netsim_s:.2f}× |")


if __name__ == "__main__":
    main()
