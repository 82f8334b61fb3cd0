"""Labelled images -> a trained network."""
