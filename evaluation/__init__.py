"""How good a model is on labelled pictures: `alexserve evaluate`."""
