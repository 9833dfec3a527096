"""Tensor parallelism: a process for each rank, all running the same steps. See docs/parallelism.md."""
