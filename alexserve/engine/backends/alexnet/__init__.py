"""AlexNet on ONNX Runtime, as graphs for the convolutions and for the head that are built from the stored weights."""
