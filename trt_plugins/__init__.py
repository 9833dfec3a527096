"""The PagedAttention plugin for TensorRT, its GPU kernels, and the CUDA calls that launch them."""
