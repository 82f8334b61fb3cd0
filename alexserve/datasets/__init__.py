"""Folders of labelled images."""
