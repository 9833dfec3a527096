"""Emits the ONNX graphs. What differs between targets is behind `target.Target`."""
