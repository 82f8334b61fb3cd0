"""From folders, archives and tables to labelled images, for training, export and evaluation."""
