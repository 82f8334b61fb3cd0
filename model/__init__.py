"""What an AlexNet is and how it learns. Only `network`, `checkpoint`, `augmentation` and `training` need torch."""
