"""A trained network -> a model folder that has been checked and calibrated."""
