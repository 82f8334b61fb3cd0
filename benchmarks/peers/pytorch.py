"""torchvision's AlexNet in fp16, channels last. The GPU also crops, averages the crops and picks the top classes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torchvision

from alexserve.manifest import weights_in
from benchmarks.peers.common import TOP_K, Reply, Setup, Steps


class TorchNetwork:
    def __init__(self, setup: Setup, device: str) -> None:
        self._setup, self._steps, self._device = setup, Steps(setup), device
        on_gpu, side = device != "cpu", self._steps.side
        dtype = torch.float16 if on_gpu else torch.float32
        torch.set_num_threads(setup.threads)
        torch.backends.cudnn.benchmark = setup.batch == 1  # it would search again for each size of batch

        stored = weights_in(Path(setup.onnx_file).read_bytes()).values()
        weights = [torch.tensor(weight).to(device, dtype) for weight in stored]
        with torch.device("meta"):
            network = torchvision.models.alexnet(num_classes=len(weights[-1])).eval()
        network.load_state_dict(dict(zip(network.state_dict(), weights, strict=True)), assign=True)
        network.avgpool = torch.nn.Identity()  # at this size of crop it only copies
        self._network = network.to(memory_format=torch.channels_last)
        self._mean, self._std = torch.tensor(np.array([self._steps.mean, self._steps.std])).to(device, dtype)
        self._staging = torch.zeros(setup.batch, side, side, 3, dtype=torch.uint8, pin_memory=on_gpu)
        for count in range(setup.batch if on_gpu else 1, 0, -1):  # cuDNN plans each size when it first sees it
            self([np.zeros((side, side, 3), np.uint8)] * count)

    @torch.inference_mode()
    def __call__(self, squares: Sequence[np.ndarray]) -> list[Reply]:
        steps, staging = self._steps, self._staging[: len(squares)]
        np.stack(squares, out=staging.numpy())
        pixels = (staging.to(self._device, non_blocking=True) - self._mean) / self._std
        crops = torch.cat([pixels[:, y : y + steps.crop, x : x + steps.crop] for x, y in steps.places])
        if self._setup.crops == 10:
            crops = torch.cat([crops, crops.flip(2)])
        if self._setup.passes > 1:
            crops = crops.repeat(self._setup.passes, 1, 1, 1)
        probabilities = self._network(crops.permute(0, 3, 1, 2)).softmax(1, dtype=torch.float32)
        means = probabilities.unflatten(0, (-1, len(squares))).mean(0)
        best = means.topk(min(TOP_K, means.shape[1]))
        return list(map(steps.reply, best.indices.tolist(), best.values.tolist()))
