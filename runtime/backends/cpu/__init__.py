"""ONNX Runtime with our operators, whose C++ is in ops/."""
