"""The backend for any other classifier: it runs the graph in `model.onnx`."""
