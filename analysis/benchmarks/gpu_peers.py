"""Milliseconds per SGD step of the spiking ResNet-18 on a GPU without netsim.

    python analysis/benchmarks/gpu_peers.py FORM

Every form has its data on the GPU, bfloat16, channels last, cuDNN's autotuner and a CUDA graph
of the whole step. None counts operations, evaluates or aggregates.
"""

import argparse
import os
import time
import warnings

import torch
from torch import nn
from torchvision.models import resnet18
from training_baselines import STEPS, JellyLIF, NorseLIF

FORMS = ["spikingjelly", "spikingjelly-float32-state", "norse", "norse-compiled"]
BATCH_SIZE, SAMPLE_COUNT, TIMED_STEP_COUNT = 128, 50_000, 100


def build_model(form: str) -> nn.Module:
    model = resnet18(num_classes=10)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.ReLU):
            model.set_submodule(path, NorseLIF() if form.startswith("norse") else JellyLIF())
    model.to("cuda", memory_format=torch.channels_last)
    if form == "spikingjelly":
        from spikingjelly.activation_based import precision

        config = precision.PrecisionConfig("bf16", neuron_storage="bf16")
        precision.prepare_model_for_precision(model, "cuda", config)
    if form == "norse-compiled":
        for module in list(model.modules()):
            if isinstance(module, NorseLIF):  # tensors on the CPU would break the graph
                parameters = module.cell.p
                module.cell.p = type(parameters)(
                    *(value.cuda() if torch.is_tensor(value) else value for value in parameters)
                )
        model.compile()
    return model


def measure_step_ms(model: nn.Module) -> float:
    images = torch.randint(256, (SAMPLE_COUNT, 32, 32, 3), dtype=torch.uint8, device="cuda")
    labels = torch.randint(10, (SAMPLE_COUNT,), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=True)

    def take_step() -> None:
        indices = torch.randint(SAMPLE_COUNT, (BATCH_SIZE,), device="cuda")
        rates = images[indices] / 255
        spikes = (torch.rand(STEPS, *rates.shape, device="cuda") < rates).bfloat16()
        with torch.autocast("cuda", torch.bfloat16):
            outputs = model(spikes.flatten(0, 1).permute(0, 3, 1, 2))
        logits = outputs.float().unflatten(0, (STEPS, -1)).mean(0)
        nn.functional.cross_entropy(logits, labels[indices]).backward()
        optimizer.step()
        optimizer.zero_grad()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            take_step()
    with torch.cuda.graph(graph, stream=stream):
        take_step()
    durations_s = []
    for _ in range(3):
        start_s = time.perf_counter()
        for _ in range(TIMED_STEP_COUNT):
            graph.replay()
        torch.cuda.synchronize()
        durations_s.append(time.perf_counter() - start_s)
    return 1e3 * min(durations_s) / TIMED_STEP_COUNT


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=FORMS)
    os.environ["SJ_LIF_CUDA_IMPLEMENTATION"] = "triton"
    warnings.simplefilter("ignore")
    torch.backends.cudnn.benchmark = True
    print(f"{measure_step_ms(build_model(parser.parse_args().form)):.2f}")
