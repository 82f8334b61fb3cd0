"""Extracts the images from a request body."""
