"""One small data set, and ways to write it out in other layouts."""

from functools import cache

from alexserve.datasets.reader import open_data_set
from tests.support.class_folders import TINTS, tinted
from tests.support.images import encoded

SEEDS = {"train": range(4), "val": range(4, 6), "test": range(6, 8)}
ROWS = [(split, label, seed) for split, seeds in SEEDS.items() for label in TINTS for seed in seeds]


@cache
def image(label, seed):
    return encoded(tinted(label, seed), "JPEG")


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def laid_out(pattern, **split_names):
    """The files of ROWS. A split that is named None is left out."""
    names = {split: split_names.get(split, split) for split in SEEDS}
    return {
        pattern.format(split=names[split], label=label, seed=seed): image(label, seed)
        for split, label, seed in ROWS
        if names[split]
    }


def class_files(seeds, labels=TINTS):
    return {f"{label}/{seed}.jpg": image(label, seed) for label in labels for seed in seeds}


def understood(source, labels=()):
    """Each kind of split's labels and images, in order. Equal for data sets that train and score the same."""
    with open_data_set(source, labels) as contents:
        names = {kind: name for kind in SEEDS if (name := contents.find(kind)) is not None}
        return {
            kind: [(label, path.read_bytes()) for path, label in contents.splits[name]] for kind, name in names.items()
        }


def expected(*splits):
    return {split: [(label, image(label, seed)) for label in TINTS for seed in SEEDS[split]] for split in splits}
