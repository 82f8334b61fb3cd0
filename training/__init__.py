"""Labelled pictures -> a trained network."""
