"""The graph for ONNX Runtime, and the graph and the engine for TensorRT."""
