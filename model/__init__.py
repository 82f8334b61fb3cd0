"""AlexNet itself: its architecture, its PyTorch network, and the weights that it can start from."""
