"""Running a batch whose items cannot all go through the model together."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Output = TypeVar("Output")


def run_in_groups(
    items: Sequence[Item], key: Callable[[Item], Key], run: Callable[[Key, list[Item]], Iterable[Output]]
) -> list[Output]:
    """Call `run` once for each key, with the items that have it. The outputs are in the order of `items`."""
    positions: dict[Key, list[int]] = defaultdict(list)
    for position, item in enumerate(items):
        positions[key(item)].append(position)
    outputs: dict[int, Output] = {}
    for shared, group in positions.items():
        outputs.update(zip(group, run(shared, [items[position] for position in group]), strict=True))
    return [outputs[position] for position in range(len(items))]
