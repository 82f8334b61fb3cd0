"""Training, exporting and evaluating, from arguments to result. The commands and the Python API both call these."""
