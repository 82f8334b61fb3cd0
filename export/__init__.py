"""Weights -> a checked model folder. Only `imagenet` works without torch."""
