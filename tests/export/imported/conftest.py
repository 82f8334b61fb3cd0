import numpy as np
import pytest
from PIL import Image

from alexserve.export.synthetic_images import synthetic_images
from tests.conftest import few_synthetic_images


@pytest.fixture(autouse=True)
def _quick_checks():
    with few_synthetic_images():
        yield


@pytest.fixture(scope="session")
def photo():
    """Not square, and with an odd margin."""
    return Image.fromarray(np.hstack(synthetic_images(2, seed=7))[:201, :334])
