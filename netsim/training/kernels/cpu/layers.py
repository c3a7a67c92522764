"""The fused layers of the CPU."""

from netsim.training.kernels.cpu.convolution import Convolution
from netsim.training.kernels.cpu.neurons import FusedLIF
from netsim.training.kernels.rewrite import FusedClasses

CPU_CLASSES = FusedClasses(FusedLIF, Convolution)
