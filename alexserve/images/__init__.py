"""An image file -> upright sRGB pixels -> crops."""
