"""A reader for each file format, which checks what a file will cost before decoding it."""
