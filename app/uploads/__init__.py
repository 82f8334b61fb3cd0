"""A request body -> the images in it."""
