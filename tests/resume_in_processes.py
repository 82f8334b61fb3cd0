"""For torchrun: one trainer runs two epochs, and a fresh one takes up the second from the first one's state."""

import sys
from copy import deepcopy
from pathlib import Path

import torch

from alexserve.model.folders import split_for_training
from alexserve.training.data import prepare
from alexserve.training.loop import Trainer
from alexserve.training.plan import Choices, Plan
from alexserve.training.team import assemble

with assemble() as team:
    data = prepare(*split_for_training(Path(sys.argv[1]), 0), team, None)
    plan = Plan.of(Choices(recipe=Path(sys.argv[2])))
    unbroken, resumed = Trainer(plan, data, team), Trainer(plan, data, team)
    unbroken.train_epoch()
    resumed.load_state_dict(deepcopy(unbroken.state_dict()))
    unbroken.train_epoch()
    resumed.train_epoch()
    torch.testing.assert_close(resumed.network.state_dict(), unbroken.network.state_dict(), atol=0, rtol=0)
    print("the same weights")
