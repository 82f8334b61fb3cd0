import os
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
import torchvision
from filelock import FileLock
from hypothesis import settings

from alexserve.export import exporter, precision
from alexserve.export.exporter import export
from alexserve.export.synthetic_images import synthetic_images
from alexserve.images.preprocessing import Preprocessing
from alexserve.model.architecture import PRESETS
from alexserve.model.checkpoint import Checkpoint
from alexserve.model.network import AlexNet
from alexserve.workflows.exporting import export_model
from tests.support.processes import serving

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test reads the user's settings or cache, or downloads anything."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("ALEXSERVE_")]:
            patch.delenv(name)
        patch.setenv("ALEXSERVE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ALEXSERVE_IMAGENET_URL", (tmp_path_factory.mktemp("nowhere") / "weights.pth").as_uri())
        yield


@pytest.fixture(scope="session", autouse=True)
def _synthetic_images_drawn_once():
    """Every export draws the same ones, which takes longer than all the rest of a tiny network's export."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (exporter, precision):
            patch.setattr(module, "synthetic_images", cache(synthetic_images))
        yield


def few_synthetic_images():
    """For an export of a full-size network in a test that is not about its precision."""
    return mock.patch.object(precision, "_SYNTHETIC_IMAGES", 4)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Gives a path that all of pytest-xdist's workers share. The first to ask for it calls `make(path)`."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def path_of(name, make):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / name).exists():
                make(shared / name)
        return shared / name

    return path_of


@pytest.fixture(scope="session")
def real_data():
    """A folder with flowers/val, photos and ordinary in it: see docs/development.md."""
    if not (folder := os.environ.get("TEST_DATA")):
        pytest.skip("TEST_DATA does not name a folder of real images")
    return Path(folder)


def liven(network):
    """Untrained weights that still tell images apart: PyTorch's own initial ones give every class 1/n."""
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, torch.nn.BatchNorm2d):
            for values in (layer.weight.data, layer.running_var):
                values.uniform_(0.5, 1.5)
            for values in (layer.bias.data, layer.running_mean):
                values.normal_(0, 0.2)
    network.classifier[-1].weight.data *= 0.3
    return network.eval()


def untrained_checkpoint(preset, labels=("ant", "bee", "cat", "dog"), **changes):
    """The same weights each time, whichever tests ran before."""
    torch.manual_seed(0)
    architecture = PRESETS[preset].model_copy(update=changes)
    return Checkpoint(liven(AlexNet(architecture, len(labels))), labels, Preprocessing(), {})


@pytest.fixture(scope="session")
def torchvision_network():
    torch.manual_seed(0)  # every worker must draw the same biases
    return liven(torchvision.models.alexnet())


@pytest.fixture(scope="session")
def torchvision_weights(made_once, request):
    return made_once(
        "alexnet.pth", lambda path: torch.save(request.getfixturevalue("torchvision_network").state_dict(), path)
    )


@pytest.fixture(scope="session")
def big_model(made_once, torchvision_weights):
    """A model folder of ImageNet's size."""
    with few_synthetic_images():
        return made_once("big", lambda folder: export_model(str(torchvision_weights), folder))


@pytest.fixture(scope="session")
def small_model(made_once):
    labels = ("ant", "=bee()", "chat noir é", "dog\x1b[2J")
    return made_once("small", lambda folder: export(untrained_checkpoint("compact", labels), folder))


@pytest.fixture(scope="session")
def server(small_model):
    with serving("flowers", small_model) as running:
        yield running
