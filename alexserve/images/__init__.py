"""Decodes image files to upright sRGB pixels, and crops them."""
