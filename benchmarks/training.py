"""Whole epochs of `alexserve train --arch torchvision` against a plain torchvision DataLoader loop, taking turns."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import click
import torch
import torchvision
from loky import cpu_count
from torchvision.transforms import v2

from alexserve.datasets.splitting import split_for_training
from alexserve.model.training.config import RunConfig, TrainingOptions
from alexserve.model.training.data import prepare
from alexserve.model.training.distributed import init_distributed
from alexserve.model.training.trainer import Trainer


def plain_loop(folder: Path, batch_size: int, device: torch.device) -> Callable[[], float]:
    """The loop from PyTorch's ImageNet example, with its cuDNN settings and without validation."""
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps, v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    images = torchvision.datasets.ImageFolder(folder, transform)
    loader = torch.utils.data.DataLoader(
        images, batch_size, True, num_workers=cpu_count(), pin_memory=device.type == "cuda", persistent_workers=True
    )
    network = torchvision.models.alexnet(num_classes=len(images.classes)).to(device)
    optimiser = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)

    def epoch() -> float:
        start = time.perf_counter()
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=False, allow_tf32=True):
            for batch in loader:
                crops, classes = (each.to(device, non_blocking=True) for each in batch)
                loss = torch.nn.functional.cross_entropy(network(crops), classes)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
            loss.item()  # waits for a GPU
        return len(images) / (time.perf_counter() - start)

    return epoch


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--epochs", type=int, help="How many epochs are timed. By default, 7 on a GPU and 2 on a CPU.")
def main(data: Path, epochs: int | None) -> None:
    """DATA has `train/` and `val/`."""
    config = RunConfig.of(TrainingOptions("torchvision"))
    with init_distributed() as context:  # its allocator setting helps the plain loop too
        start = time.perf_counter()
        images = prepare(*split_for_training(data, config.seed), context, None)
        print(f"On {context.device}. Decoding {images.size} images, once: {time.perf_counter() - start:.1f} s")
        trainer = Trainer(config, images, context)
        plain_epoch = plain_loop(data / "train", config.recipe.optimisation.batch_size, context.device)
        # A GPU's first epochs load kernels, plan convolutions and grow the pools of memory.
        untimed, timed = (2, epochs or 7) if context.device.type == "cuda" else (0, epochs or 2)
        turns = [(images.size / trainer.train_epoch().seconds, plain_epoch()) for _ in range(untimed + timed)][untimed:]
    for number, (ours, theirs) in enumerate(turns, 1):
        print(f"Epoch {number}: alexserve {ours:.0f} images a second, with validation; the plain loop {theirs:.0f}")
    print(f"Ratio: {statistics.median(ours / theirs for ours, theirs in turns):.2f}")


if __name__ == "__main__":
    main()
