"""Exporting a trained network to a model folder: ONNX, parity and precision checks, and calibration."""
