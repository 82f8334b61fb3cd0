"""How good a model is on labelled images: `alexserve evaluate`."""
