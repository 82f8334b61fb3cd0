"""Inference: loads model folders, batches images and builds results. It imports neither torch nor HTTP code."""

import os

# ONNX Runtime sends telemetry unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
