"""A run in forms that production can load without gluetune."""

import os

# ONNX Runtime's own builds report to Microsoft unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
