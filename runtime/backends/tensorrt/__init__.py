"""TensorRT with our plugin, driven through cuda-python."""
