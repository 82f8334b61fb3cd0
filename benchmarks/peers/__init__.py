"""Other servers, each set up as well as its own docs allow, on a model folder's weights."""
