"""Scoring a model on labelled images, for `alexserve evaluate`."""
