"""Training: recipes, augmentation, optimisers, the training loop, and resumable runs."""
