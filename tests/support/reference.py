"""The answers that PyTorch and torchvision give, with none of alexserve's code."""

import numpy as np
import torch
from torchvision import transforms

NORMALISE = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def torch_crops(image, crops):
    square = transforms.CenterCrop(256)(transforms.Resize(256)(image))
    views = transforms.TenCrop(224)(square) if crops == 10 else [transforms.CenterCrop(224)(square)]
    return torch.stack([NORMALISE(transforms.ToTensor()(view)) for view in views])


@torch.no_grad()
def torch_probabilities(network, image, crops):
    return network(torch_crops(image, crops)).softmax(1).mean(0).numpy()


@torch.no_grad()
def torch_dropout_logits(network, image, masks):
    """The centre crop's logits, with each dropout layer's mask given as [samples, inputs]."""
    x, masks = network.features(torch_crops(image, 1)).flatten(1), iter(masks)
    for layer in network.classifier:
        x = x * torch.tensor(next(masks)) / (1 - layer.p) if isinstance(layer, torch.nn.Dropout) else layer(x)
    return x.numpy()


@torch.no_grad()
def torch_heatmap_logits(network, image):
    """The centre crop's logits with no cell of its last feature map, and then with each cell alone."""
    maps = network.features(torch_crops(image, 1)).flatten(2)
    cells = torch.eye(1 + maps.shape[2])[:, None, 1:]
    return network.classifier((maps * cells).flatten(1)).numpy()


def by_index(result, field="probability"):
    """A result's probabilities in the order of the labels, from the Python API or from JSON."""
    predictions = (result if isinstance(result, dict) else result.model_dump())["predictions"]
    return np.array([guess[field] for guess in sorted(predictions, key=lambda guess: guess["index"])])


def distance(first, second):
    """Total variation."""
    return np.abs(first - second).sum() / 2
