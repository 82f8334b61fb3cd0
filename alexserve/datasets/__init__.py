"""Finding labelled images in folders, splitting them, and decoding them for training and export."""
