"""AlexNet: its architecture, its PyTorch network, checkpoints and other sources of weights, and training."""
