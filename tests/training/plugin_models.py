"""Models as users write them, for the tests to name as plug-ins."""

import math
from collections import OrderedDict

import norse.torch as snn
import torch
from torch import nn


def _cell():
    """Norse's default would scale the input by a tenth, and leave the network silent."""
    return snn.LIFBoxCell(
        snn.LIFBoxParameters(tau_mem_inv=torch.tensor(500.0), v_th=torch.tensor(0.2))
    )


def stepwise(input_shape, classes, hidden=48):
    size = math.prod(input_shape)
    return snn.SequentialState(
        nn.Flatten(), nn.Linear(size, hidden), _cell(), nn.Linear(hidden, classes)
    )


def plain_sequential(input_shape, classes):
    names = "flatten", "first", "cell", "last"
    return nn.Sequential(OrderedDict(zip(names, stepwise(input_shape, classes), strict=True)))


class OwnLoop(nn.Module):
    def __init__(self, input_shape, classes):
        super().__init__()
        self.first, self.cell = nn.Linear(math.prod(input_shape), 48), _cell()
        self.last = nn.Linear(48, classes)

    def forward(self, sequence):
        state, outputs = None, []
        for step in sequence:
            spikes, state = self.cell(self.first(step.flatten(1)), state)
            outputs.append(self.last(spikes))
        return torch.stack(outputs)


class KeepsState(OwnLoop):
    state = None

    def forward(self, sequence):
        for step in sequence:
            spikes, self.state = self.cell(self.first(step.flatten(1)), state=self.state)
        return self.last(spikes)


def whole_sequence(input_shape, classes):
    first = snn.Lift(nn.Conv2d(1, 4, 3))
    return snn.SequentialState(first, snn.LIF(), nn.Flatten(2), nn.Linear(144, classes), snn.LI())


def step_cell_on_a_sequence(input_shape, classes):
    return snn.SequentialState(nn.Flatten(2), snn.LIF(), nn.Linear(64, classes), snn.LICell())


def sequence_cell_on_a_step(input_shape, classes):
    model = OwnLoop(input_shape, classes)
    model.cell = snn.LIF()
    return model


def recurrent(input_shape, classes):
    cell = snn.LIFRecurrentCell(math.prod(input_shape), 20)
    return snn.SequentialState(nn.Flatten(), cell, snn.LILinearCell(20, classes))


class Awkward(nn.Module):
    """A frozen layer, dropout, an unused parameter, a bare product, and buffers of every kind."""

    def __init__(self, input_shape, classes):
        super().__init__()
        self.frozen = nn.Linear(math.prod(input_shape), 20).requires_grad_(False)
        self.norm, self.relu, self.drop = (
            nn.BatchNorm1d(20, momentum=None),
            nn.ReLU(),
            nn.Dropout(0.2),
        )
        self.out = nn.Parameter(0.1 * torch.randn(20, classes))
        self.unused = nn.Parameter(torch.ones(3))
        self.register_buffer("scalar", torch.tensor(2.0))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.scalar = self.scalar + self.calls
        return self.drop(self.relu(self.norm(self.frozen(x.view(len(x), -1))))) @ self.out


def depthwise(input_shape, classes):
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.Conv2d(16, 16, 3, padding=1, groups=16),
        nn.ConvTranspose2d(16, 4, 2, stride=2, groups=2),
        nn.Flatten(),
        nn.Linear(4 * 16 * 16, classes),
    )


class ByRows(nn.Module):
    """Reads an image as a sequence of its 8 rows."""

    def __init__(self, input_shape, classes, kind):
        super().__init__()
        self.kind, self.first, self.last = kind, nn.Linear(8, 8), nn.Linear(64, classes)
        self.lstm, self.relu = nn.LSTM(8, 8, batch_first=True), nn.ReLU()

    def forward(self, x):
        rows = self.first(x)
        if self.kind == "lstm":
            self.lstm.flatten_parameters()  # on a GPU, this moves the weights
            rows = self.lstm(rows[:, 0])[0]
        elif self.kind == "attention":
            rows = nn.functional.scaled_dot_product_attention(rows, rows, rows)
        else:
            rows = self.relu(rows.flatten(0, 2))
        return self.last(rows.reshape(len(x), 64))


class MaxNorm(nn.Module):
    """Limits its weights on every call, in place or by giving them new memory."""

    def __init__(self, input_shape, classes, in_place):
        super().__init__()
        self.in_place, self.relu = in_place, nn.ReLU()
        self.first, self.last = nn.Linear(64, 16), nn.Linear(16, classes)

    def forward(self, x):
        limited = self.first.weight.data.renorm(2, 0, 0.57)
        if self.in_place:
            self.first.weight.data.copy_(limited)
        else:
            self.first.weight.data = limited
        return self.last(self.relu(self.first(x.flatten(1))))


def masked(input_shape, classes, persistent=True):
    model = Awkward(input_shape, classes)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]), persistent)
    return model


def wrong_width(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, classes + 1), nn.ReLU())


def wrong_input(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(63, classes), nn.ReLU())


def no_neurons(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, classes))


def all_frozen(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, classes), nn.ReLU()).requires_grad_(False)


def not_a_model(input_shape, classes):
    return [1, 2]


def pooled(input_shape, classes):
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Conv2d(16, classes, 4), nn.Flatten())
