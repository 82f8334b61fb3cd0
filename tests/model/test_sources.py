"""Weights as other training scripts save them. Each must equal the plain state dict."""

import argparse
import collections
import enum
import pathlib
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from alexserve.errors import AlexserveError
from alexserve.model import state_dicts
from alexserve.model.architecture import PRESETS
from alexserve.model.network import AlexNet
from alexserve.model.sources import load_weights

NARROW = PRESETS["torchvision"].model_copy(update={"hidden_width": 8})


class CfgNode(dict):
    """As yacs has it."""


class AttributeDict(dict):
    pass


class Mode(enum.Enum):
    MAX = 1


@pytest.fixture(scope="module")
def state():
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:  # so that each file is 10 MB, and not 230
        patch.setattr(state_dicts, "PRESETS", {"torchvision": NARROW})
        yield AlexNet(NARROW, 3).state_dict()


def prefixed(prefix, state, scale=1):
    return {prefix + name: scale * tensor for name, tensor in state.items()}


def from_torchvisions_script(state):
    extras = {"args": argparse.Namespace(lr=0.1, data=pathlib.Path("data")), "best": np.float64(0.9), "n": np.int64(3)}
    return {"model": state, "model_ema": prefixed("module.", state, 2), "history": np.arange(3), **extras}


def from_lightning(state):
    weights = {**prefixed("model.", state), **prefixed("model_ema.", state, 2), "criterion.weight": torch.ones(3)}
    options = AttributeDict(mode=Mode.MAX, counts=collections.defaultdict(list, a=[1]))
    return {"state_dict": weights, "hyper_parameters": options, "pytorch-lightning_version": "2.5"}


SAVERS = {
    "safetensors": save_file,
    "safetensors, prefixed": lambda state, path: save_file(prefixed("net.", state), path),
    "torchvision's script": lambda state, path: torch.save(from_torchvisions_script(state), path),
    "lightning": lambda state, path: torch.save(from_lightning(state), path),
    "compiled and parallel": lambda state, path: torch.save(prefixed("_orig_mod.module.backbone.", state), path),
    "parallel features": lambda state, path: torch.save(
        {name.replace("features.", "features.module."): tensor for name, tensor in state.items()}, path
    ),
    "meters and a config": lambda state, path: torch.save(
        {"model": state, "losses": collections.deque([0.5]), "config": CfgNode(lr=0.1)}, path
    ),
    "any key": lambda state, path: torch.save(
        {"net": state, "model": {"name": "a"}, "format_version": "mine", "acc": 0.9}, path
    ),
    "before PyTorch 1.6": lambda state, path: torch.save(
        {
            "model": state,
            "args": argparse.Namespace(data=pathlib.Path("a")),
            "best": np.float32(0.9),
            "n": np.arange(3),
        },
        path,
        _use_new_zipfile_serialization=False,
    ),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_weights_equal_their_plain_twin(save, state, tmp_path):
    save(state, tmp_path / "weights")
    torch.testing.assert_close(load_weights(str(tmp_path / "weights")).network.state_dict(), state, rtol=0, atol=0)


def test_code_beside_the_weights_is_skipped_and_not_run(state, tmp_path):
    class Writer:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    torch.save({"model": state, "extra": Writer()}, tmp_path / "weights.pth")
    assert load_weights(str(tmp_path / "weights.pth")).network.classifier[6].out_features == 3
    assert not (tmp_path / "written").exists()


def cut_short(save):
    def write(state, path):
        save(state, path)
        path.write_bytes(path.read_bytes()[:100_000])

    return write


def zipped(_, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights.pth", "")


REFUSED = {
    "several networks.*teacher": lambda state, path: torch.save({"teacher": state, "student": state}, path),
    "another layer, head.weight": lambda state, path: torch.save(state | {"head.weight": torch.ones(2, 3)}, path),
    "whole model": lambda _, path: torch.save(torch.nn.Linear(2, 2), path),
    "safe loader": lambda state, path: torch.save(state, path, pickle_protocol=4),
    "Git LFS": lambda _, path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "neither a PyTorch file": lambda _, path: path.write_text("<!DOCTYPE html><title>Sign in</title>"),
    "unpack it": zipped,
    "damaged or incomplete": cut_short(torch.save),
    "damaged safetensors": cut_short(save_file),
}


@pytest.mark.parametrize(("cause", "save"), REFUSED.items(), ids=REFUSED)
def test_a_refusal_names_the_true_cause(cause, save, state, tmp_path):
    save(state, tmp_path / "weights")
    with pytest.raises(AlexserveError, match=cause) as refusal:
        load_weights(str(tmp_path / "weights"))
    assert ("damaged" in str(refusal.value).removeprefix(str(tmp_path))) == ("damaged" in cause)


def test_mean_and_std_are_for_a_state_dict(state, tmp_path):
    torch.save(state, path := tmp_path / "weights.pth")
    preprocessing = load_weights(str(path), (0.5, 0.4, 0), (1, 0.5, 0.25)).preprocessing
    assert (preprocessing.mean, preprocessing.std) == ((0.5, 0.4, 0), (1, 0.5, 0.25))
    with pytest.raises(AlexserveError, match="divide them by 255"):
        load_weights(str(path), (123.7, 116.3, 103.5))
    with pytest.raises(AlexserveError, match="has its own"):
        load_weights("flowers", (0.5, 0.5, 0.5))
