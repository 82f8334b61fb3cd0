"""Classifiers other than AlexNet, from an ONNX file or from timm."""
