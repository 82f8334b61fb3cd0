"""Training on each kind of device, and moving a run between them."""

import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch

from alexserve.model.sources import load_weights
from alexserve.model.training import batching
from alexserve.model.training.augmentation import Views
from alexserve.model.training.config import TrainingOptions
from alexserve.model.training.distributed import DistributedContext, init_distributed
from alexserve.model.training.run import Run
from alexserve.model.training.trainer import Trainer
from tests.support.class_folders import TINY, recipe_file, write_classes
from tests.support.gpu import DEVICES, on_a_gpu
from tests.support.images import scene

EPOCHS = 3
RECIPE = f"{TINY}[optimisation]\nbatch_size = 8\nepochs = {EPOCHS}\n[augmentation]\ncutmix = 0.3\nresizemix = 0.3"


class Runs:
    """Short runs with `--other`, and without the export."""

    def __init__(self, folder):
        self.folder, self.recipe = folder, recipe_file(folder, RECIPE)
        self.data, self.other = write_classes(folder / "data", 6), folder / "other"
        self.other.mkdir()
        for seed in range(4):
            scene(100 + seed, (64, 64)).save(self.other / f"{seed}.jpg")

    def finish(self, name, device, **options):
        with init_distributed() as found:
            context = found if device == "cuda" else DistributedContext(torch.device("cpu"))
            with (run := Run(self.folder / name, context)).claimed():
                run.train([self.data], self.other, TrainingOptions(recipe=self.recipe, **options), resume=True)
        return torch.load(self.folder / name / "checkpoint.pt")["state_dict"]

    def interrupt(self, name, device, **options):
        """Stop the run after its first epoch."""
        train_epoch = Trainer.train_epoch

        def first_epoch_only(trainer, *arguments):
            if trainer.history:
                raise KeyboardInterrupt
            return train_epoch(trainer, *arguments)

        with patch.object(Trainer, "train_epoch", first_epoch_only), pytest.raises(KeyboardInterrupt):
            self.finish(name, device, **options)
        return self.folder / name


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@on_a_gpu
@pytest.mark.parametrize("arch", ["compact", "paper", "torchvision"])
def test_an_interrupted_run_on_a_gpu_resumes_to_the_same_weights(arch, runs, caplog):
    caplog.set_level("INFO", "alexserve")
    runs.interrupt("resumed", "cuda", arch=arch)
    resumed = runs.finish("resumed", "cuda", arch=arch)
    assert "Resuming after epoch 1" in caplog.text
    assert_equal(resumed, runs.finish("unbroken", "cuda", arch=arch))


@on_a_gpu
def test_what_a_gpu_saved_opens_without_one(runs, monkeypatch):
    unfinished = shutil.copytree(runs.interrupt("run", "cuda"), runs.folder / "unfinished")
    runs.finish("run", "cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # torch.load now refuses CUDA tensors
    assert all(each.is_cpu for each in torch.load(runs.folder / "run/checkpoint.pt")["state_dict"].values())
    assert load_weights(str(unfinished)).provenance["epochs"] == 1
    runs.finish("unfinished", "cpu")
    assert load_weights(str(unfinished / "checkpoint.pt")).provenance["epochs"] == EPOCHS


@on_a_gpu
def test_a_run_from_a_cpu_resumes_on_a_gpu(runs):
    folder = runs.interrupt("run", "cpu")
    runs.finish("run", "cuda")
    assert load_weights(str(folder / "checkpoint.pt")).provenance["epochs"] == EPOCHS


@on_a_gpu
def test_images_that_do_not_fit_on_the_gpu_give_the_same_weights(runs, monkeypatch):
    expected = runs.finish("on-the-gpu", "cuda")
    monkeypatch.setattr(batching, "_MAX_SHARE_OF_FREE_MEMORY", 0)
    assert_equal(runs.finish("on-disk", "cuda"), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_batches_are_the_same_from_the_device_and_from_the_host(device):
    arrays, device = [np.arange(40, dtype=np.uint8).reshape(10, 4), np.arange(10)], torch.device(device, 0)
    indices = [np.array([7, 0, 7]), np.array([2, 9])]
    expected = [[array[rows].tolist() for array in arrays] for rows in indices]
    for source in (arrays, [torch.from_numpy(array).to(device) for array in arrays]):
        assert [[each.tolist() for each in batch] for batch in batching.batches(source, indices, device)] == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("side", [1, 7, 100])
def test_a_view_can_be_shrunk_to_any_size(side, device):
    images = torch.arange(2.0, device=device).view(2, 1, 1, 1).repeat(1, 256, 256, 3)
    whole = torch.zeros(2, 2, device=device), torch.ones(2, 2, device=device)
    crops = Views(*whole, patch=(0, 0, side / 224), shrunk=True).of(images, 224)
    assert crops[0, 0].sum().item() == pytest.approx(side**2, rel=1e-3)
