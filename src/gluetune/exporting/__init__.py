"""Exporting a run to formats that load without gluetune: transformers, peft and ONNX."""

import os

# ONNX Runtime's own builds report to Microsoft unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
