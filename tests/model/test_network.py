import pytest
import torch

from alexserve.model.architecture import PRESETS
from alexserve.model.network import AlexNet, LocalResponseNorm


def layers(preset, kind):
    with torch.device("meta"):
        return [layer for layer in AlexNet(PRESETS[preset], 1000).modules() if isinstance(layer, kind)]


def test_the_paper_preset_has_the_papers_kernels():
    kernels = [tuple(layer.weight.shape) for layer in layers("paper", torch.nn.Conv2d | torch.nn.Linear)]
    assert kernels == [
        (96, 3, 11, 11),
        (256, 48, 5, 5),
        (384, 256, 3, 3),
        (384, 192, 3, 3),
        (256, 192, 3, 3),
        (4096, 9216),
        (4096, 4096),
        (1000, 4096),
    ]


def test_the_first_layer_turns_224_into_55():
    assert layers("paper", torch.nn.Conv2d)[0](torch.empty(1, 3, 224, 224, device="meta")).shape == (1, 96, 55, 55)


def test_local_response_normalisation_is_the_papers_formula():
    x = 50 * torch.rand(1, 12, 2, 2, generator=torch.Generator().manual_seed(0))
    neighbours = torch.stack([(x[:, max(0, i - 2) : i + 3] ** 2).sum(1) for i in range(12)], 1)
    first, _second = layers("paper", LocalResponseNorm)
    torch.testing.assert_close(first(x), x / (2 + 1e-4 * neighbours) ** 0.75)


@pytest.mark.parametrize(("preset", "order"), [("paper", "LDLDL"), ("torchvision", "DLDLL")])
def test_dropout_is_where_each_original_has_it(preset, order):
    assert "".join(type(layer).__name__[0] for layer in layers(preset, torch.nn.Linear | torch.nn.Dropout)) == order


def test_torchvisions_state_dict_loads_unchanged(torchvision_network):
    ours = AlexNet(PRESETS["torchvision"], 1000).eval()
    ours.load_state_dict(torchvision_network.state_dict())
    crops = torch.randn(2, 3, 224, 224)
    torch.testing.assert_close(ours(crops), torchvision_network(crops))


def test_inverted_dropout_equals_the_original_form():
    """The original drops units without scaling in training, and scales the next layer's weights when testing."""
    torch.manual_seed(0)
    architecture = PRESETS["paper"].model_copy(update={"hidden_width": 64})
    head, x = AlexNet(architecture, 5).classifier, torch.rand(8, architecture.feature_count)
    fc6, fc7, fc8 = (layer for layer in head if isinstance(layer, torch.nn.Linear))
    keep, kept = 1 - architecture.dropout, []
    for layer in head:
        if isinstance(layer, torch.nn.Dropout):
            layer.register_forward_hook(lambda _, __, output: kept.append(output != 0))

    def original(masks, weight_scale):
        y = fc6(x).relu() * masks[0]
        y = (y @ (weight_scale * fc7.weight / keep).T + fc7.bias).relu() * masks[1]
        return y @ (weight_scale * fc8.weight / keep).T + fc8.bias

    torch.testing.assert_close(head.train()(x), original(kept, weight_scale=1))
    torch.testing.assert_close(head.eval()(x), original([1, 1], weight_scale=keep))
