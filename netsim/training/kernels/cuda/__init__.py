"""Training on a GPU: Triton kernels, CUDA graphs, and several devices at once."""
