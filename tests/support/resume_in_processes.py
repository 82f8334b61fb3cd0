"""For torchrun: one trainer runs two epochs, and a fresh one takes up the second from the first one's state."""

import sys
from copy import deepcopy
from pathlib import Path

import torch

from alexserve.datasets.splitting import split_for_training
from alexserve.model.training.config import RunConfig, TrainingOptions
from alexserve.model.training.data import prepare
from alexserve.model.training.distributed import init_distributed
from alexserve.model.training.trainer import Trainer


def compare(context):
    data = prepare(*split_for_training(Path(sys.argv[1]), 0), context, None)
    config = RunConfig.of(TrainingOptions(recipe=Path(sys.argv[2])))
    unbroken, resumed = Trainer(config, data, context), Trainer(config, data, context)
    unbroken.train_epoch()
    resumed.load_state_dict(deepcopy(unbroken.state_dict()))
    unbroken.train_epoch()
    resumed.train_epoch()
    torch.testing.assert_close(resumed.network.state_dict(), unbroken.network.state_dict(), atol=0, rtol=0)
    print("the same weights")


def gloo_workers():
    """Only Linux lists them. One that is left at exit may abort the process."""
    return [path for path in Path("/proc/self/task").glob("*/comm") if "gloo_run" in path.read_text()]


with init_distributed() as context:
    compare(context)
    assert gloo_workers() or sys.platform != "linux"
assert not gloo_workers()
