class GpuError(Exception):
    """A fault of the driver, TensorRT or their setup. The message says the way out where there is one."""
