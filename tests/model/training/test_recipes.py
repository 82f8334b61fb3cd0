"""Recipe files, and the parts of the 2012 recipe against the paper's own words."""

import numpy as np
import pytest
import torch
from torch.nn.functional import grid_sample

from alexserve import AlexserveError
from alexserve.datasets.splitting import split_for_training
from alexserve.images.preprocessing import Preprocessing
from alexserve.model.checkpoint import network_from
from alexserve.model.training.augmentation import Augmenter, Views
from alexserve.model.training.config import RunConfig, TrainingOptions
from alexserve.model.training.data import ColourStatistics, prepare
from alexserve.model.training.distributed import DistributedContext
from alexserve.model.training.history import Epoch
from alexserve.model.training.initialization import fresh_network, preprocessing_for, tie_positions
from alexserve.model.training.optimisers import Muon, rate_at
from alexserve.model.training.recipe import Recipe
from tests.support.class_folders import recipe_file, write_classes

PAPER = RunConfig.of(TrainingOptions("paper"))
RAW = Preprocessing(mean=(0, 0, 0), std=(1 / 255,) * 3)
ALONE = DistributedContext(torch.device("cpu"))


def augmenter(colours=None, **changes):
    recipe = PAPER.recipe.changed({"augmentation": changes}).augmentation
    torch.manual_seed(0)
    return Augmenter(recipe, RAW, colours or ColourStatistics(np.zeros(3), np.zeros((3, 3))), ALONE)


def test_the_paper_starts_with_its_weights_and_biases():
    layers = list(fresh_network(PAPER.architecture, 1000, PAPER.recipe.start).named_layers().values())
    assert [layer.weight.std().item() for layer in layers] == pytest.approx([0.01] * 8, rel=0.02)
    assert [layer.bias.unique().item() for layer in layers] == [0, 1, 0, 1, 1, 1, 1, 0]


def test_the_mean_and_the_colour_axes_come_from_the_training_images(tmp_path):
    data = prepare(*split_for_training(write_classes(tmp_path, 4), 0), ALONE, None)
    pixels = data.share.images.reshape(-1, 3) / 255
    preprocessing = preprocessing_for(PAPER.recipe.start, data.colours)
    assert preprocessing.mean == pytest.approx(pixels.mean(axis=0), abs=0.005)
    assert preprocessing.std == RAW.std
    assert data.colours.covariance == pytest.approx(np.cov(pixels.T), abs=0.002)


def test_pca_colour_adds_each_eigenvector_times_its_eigenvalue_and_a_gaussian():
    covariance = np.array([[0.08, 0.05, 0.03], [0.05, 0.07, 0.04], [0.03, 0.04, 0.09]])
    augment = augmenter(ColourStatistics(np.zeros(3), covariance))
    tints = []
    for _ in range(10):
        crops, _ = augment(torch.zeros(50, 256, 256, 3, dtype=torch.uint8))
        assert (crops == crops[..., :1, :1]).all()  # one draw for a whole image
        tints.append(crops[..., 0, 0].float() / 255)
    values, vectors = np.linalg.eigh(covariance)
    assert (torch.cat(tints).numpy() @ vectors / values).std(axis=0) == pytest.approx([0.1] * 3, rel=0.1)


def test_the_papers_crops_are_exact_windows_and_their_mirrors():
    images = torch.randint(256, (40, 256, 256, 3), dtype=torch.uint8)
    crops, views = augmenter()(images)
    seen = set()
    for image, crop, start, length in zip(images, crops, 256 * views.starts, 256 * views.lengths, strict=True):
        top, left, mirrored = int(start[0]), int(start[1] + min(0, length[1])), bool(length[1] < 0)
        window = image[top : top + 224, left : left + 224].permute(2, 0, 1)
        assert (crop.float() - (window.flip(2) if mirrored else window)).abs().max() < 0.01
        seen.add((top, left, mirrored))
    assert len(seen) > 35
    assert {mirrored for *_, mirrored in seen} == {True, False}


def test_with_everything_off_a_crop_is_the_centre():
    images = torch.randint(256, (4, 256, 256, 3), dtype=torch.uint8)
    crops, _ = augmenter(crops="centre", mirrors=False)(images)
    assert (crops.float().permute(0, 2, 3, 1) - images[:, 16:240, 16:240]).abs().max() < 0.01


def test_resized_views_are_bilinear_for_a_map_of_any_size():
    _, views = augmenter(crops="resized")(torch.zeros(8, 256, 256, 3, dtype=torch.uint8))
    maps = torch.rand(8, 18, 18, 5)
    down, across = (
        2 * (views.starts[..., None] + views.lengths[..., None] * (torch.arange(13) + 0.5) / 13) - 1
    ).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), -1)
    expected = grid_sample(maps.permute(0, 3, 1, 2), grid, padding_mode="border", align_corners=False)
    torch.testing.assert_close(views.of(maps, 13), expected)


def test_resizemix_pastes_the_whole_of_the_previous_view_scaled_down():
    views = Views(torch.zeros(2, 2), torch.ones(2, 2), patch=(0.25, 0.5, 0.5), shrunk=True)
    maps = torch.zeros(2, 16, 16, 1)
    maps[0, :, 8:] = 1
    mixed = views.of(maps, 16)[1, 0]
    assert mixed[4:12, 13:].eq(1).all()
    assert mixed[:, :11].eq(0).all()
    assert mixed.mean() == pytest.approx(0.5 * views.mixed(torch.eye(2))[1, 0])


def test_cutmix_mixes_labels_as_it_mixes_pixels():
    views = Views(torch.zeros(3, 2), torch.ones(3, 2), patch=(0.25, 0.5, 0.5))
    labels = torch.eye(3)
    torch.testing.assert_close(views.of(labels[:, None, None].repeat(1, 8, 8, 1), 8).mean((2, 3)), views.mixed(labels))
    assert views.mixed(labels)[1].tolist() == [0.25, 0.75, 0]


def test_the_rate_falls_tenfold_when_validation_stalls_and_at_most_three_times():
    losses = [3, 2, 1, *[1.5] * 60]
    history = [Epoch(0, 0, 0, 0, loss, 0.5, 0) for loss in losses]
    rates = [rate_at(PAPER.recipe.optimisation, 0, history[:done]) for done in (0, 12, 13, 23, 33, 63)]
    assert rates == pytest.approx([1e-2, 1e-2, 1e-3, 1e-4, 1e-5, 1e-5])


def test_muon_takes_the_steps_that_pytorchs_does():
    torch.manual_seed(0)
    recipe, start = Recipe.built_in("compact").optimisation, torch.randn(12, 40)
    ours, theirs = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.clone())
    reference = torch.optim.Muon(
        [theirs], recipe.rate, recipe.weight_decay, recipe.momentum, adjust_lr_fn="match_rms_adamw"
    )
    muon = Muon([ours], recipe, torch.bfloat16)
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(12, 40)
        muon.step()
        reference.step()
    torch.testing.assert_close(ours - start, theirs - start, atol=1e-4, rtol=0)


def test_untying_changes_no_answer():
    config = RunConfig.of(TrainingOptions())
    network, crops = fresh_network(config.architecture, 3, config.recipe.start).eval(), torch.randn(2, 3, 224, 224)
    tie_positions(network)
    tied = network(crops)
    network = network_from(network.plain_state_dict(), config.architecture, 3)
    torch.testing.assert_close(network(crops), tied)


def test_a_small_folder_gets_more_epochs_unless_they_are_named():
    default, named = (RunConfig.of(TrainingOptions(epochs=epochs)).recipe.optimisation for epochs in (None, 5))
    assert default.epochs_for(100) > default.epochs_for(2000) > default.epochs_for(100_000) == default.epochs
    assert named.epochs_for(100) == 5


def test_a_file_from_notepad_changes_only_what_it_names(tmp_path):
    (path := tmp_path / "recipe.toml").write_bytes(b"\xef\xbb\xbf[augmentation]\r\nmirrors = false\r\n")
    recipe = RunConfig.of(TrainingOptions("paper", recipe=path)).recipe
    assert recipe.augmentation == PAPER.recipe.augmentation.model_copy(update={"mirrors": False})
    assert recipe.optimisation == PAPER.recipe.optimisation


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[network]\ndropuot = 0.1", r"network\.dropuot"),
        ("dropout = 0.1", "dropout"),
        ("network = 1", "network"),
        ("[network]\ndropout = 1", "less than 1"),
        ("[network]\nwidths = [3, 4, 4, 4, 4]", "must be even"),
        ("network:\n  dropout: 0.1", "not TOML"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(text, cause, tmp_path):
    with pytest.raises(AlexserveError, match=cause):
        RunConfig.of(TrainingOptions("paper", recipe=recipe_file(tmp_path, text)))
