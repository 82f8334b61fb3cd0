"""AlexNet on ONNX Runtime. Separate graphs for the convolutions and the head are built from the stored weights."""
