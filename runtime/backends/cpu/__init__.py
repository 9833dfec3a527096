"""ONNX Runtime with our operators, whose C++ is in ops/."""

import os

# Read when onnxruntime is imported. Its own disable_telemetry_events() does not stop it from looking up hosts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
