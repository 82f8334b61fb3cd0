"""Which images are held out: with copies, with several data sets, and for weights that have seen some of them."""

from contextlib import ExitStack
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from alexserve import AlexserveError
from alexserve.datasets.copies import fingerprint
from alexserve.datasets.first_split import first_split
from alexserve.datasets.reader import open_data_set
from alexserve.datasets.seen import SeenImages
from alexserve.datasets.splitting import split_data_sets
from tests.support.data_sets import class_files, image, laid_out, write_files
from tests.support.images import decode, encoded

CLASSES = ["sky", "turf"]
NOTHING = SeenImages()


def split(*folders, seed=0, seen=NOTHING):
    with ExitStack() as stack:
        return split_data_sets([stack.enter_context(open_data_set(each)) for each in folders], seed, seen)[:2]


def seen_after(training, held_out, before=NOTHING):
    trained_on, held = (frozenset(fingerprint(decode(path)) for path, _ in part) for part in (training, held_out))
    return SeenImages(trained_on | before.trained_on, held)


def resaved(content):
    return encoded(Image.open(BytesIO(content)).resize((100, 100)), "JPEG", quality=85)


def images(examples):
    return {(label, path.name.partition(".")[0]) for path, label in examples}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("old"), class_files(range(20), CLASSES))


def test_clean_class_folders_are_split_as_they_always_were(old, tmp_path):
    assert split(old, seed=3) == first_split(old, 3)
    damaged = write_files(tmp_path, class_files(range(20), CLASSES) | {"sky/broken.jpg": "?"})
    assert list(map(images, split(damaged))) == list(map(images, split(old)))


@pytest.mark.parametrize("copy", [bytes, resaved])
def test_copies_stay_on_one_side_of_the_cut(copy, tmp_path):
    files = class_files(range(14), CLASSES)
    training, held_out = split(write_files(tmp_path, files | {f"{n}.copy.jpg": copy(c) for n, c in files.items()}))
    assert not images(training) & images(held_out)
    assert (len(training), len(held_out)) == (48, 8)


def test_copies_of_training_images_are_dropped_from_the_validation_split(tmp_path, caplog):
    copies = {
        "val/sky/a.jpg": image("sky", 0),
        "val/sky/b.jpg": resaved(image("sky", 1)),
        "val/sky/c.jpg": image("turf", 0),
    }
    training, held_out = split(write_files(tmp_path, laid_out("{split}/{label}/{seed}.jpg") | copies))
    assert [{path.stem for path, _ in part} for part in (training, held_out)] == [set("0123"), set("45")]
    assert "copies of training images (3)" in caplog.text


def test_copies_of_test_images_are_not_trained_on(tmp_path, caplog):
    clean = split(write_files(tmp_path, laid_out("{split}/{label}/{seed}.jpg")))
    assert split(write_files(tmp_path, {"train/sky/a.jpg": image("sky", 6)})) == clean
    assert "copies of test images (1)" in caplog.text
    training, _ = split(write_files(tmp_path / "test", class_files(range(4))).parent)
    assert set(training) > set(clean[0])
    assert "repeats most of the training images" in caplog.text


def test_splits_may_be_given_one_by_one(tmp_path):
    write_files(tmp_path, laid_out("{split}/{label}/{seed}.jpg"))
    assert list(map(images, split(*(tmp_path / name for name in ["train", "val", "test"])))) == list(
        map(images, split(tmp_path))
    )


def test_frames_from_a_fixed_camera_are_not_copies(tmp_path):
    for label in CLASSES:
        for number in range(10):
            frame = np.array(Image.open(BytesIO(image(label, 0))))
            frame[number, number] = 0
            write_files(tmp_path, {f"{label}/{number}.png": encoded(Image.fromarray(frame))})
    assert list(map(len, split(tmp_path))) == [16, 4]


def test_classes_of_one_repeated_image_are_refused(tmp_path):
    write_files(tmp_path, {f"{label}/{n}.jpg": image(label, 0) for label in CLASSES for n in range(5)})
    with pytest.raises(AlexserveError, match="two that are not copies"):
        split(tmp_path)


def test_several_data_sets_are_split_as_one(old, tmp_path):
    first = write_files(tmp_path / "a", class_files(range(8), CLASSES))
    second = write_files(tmp_path / "b", {n.title(): c for n, c in class_files(range(8, 20), CLASSES).items()})
    assert list(map(images, split(first, second))) == list(map(images, split(old)))


@pytest.mark.parametrize("recorded", [True, False])
def test_retraining_keeps_the_old_hold_out_and_learns_every_correction(recorded, old, tmp_path):
    training, held_out = split(old, seed=5)
    seen = seen_after(training, held_out if recorded else [])
    (trained, _), (held, _) = training[0], held_out[0]
    files = {"turf/was-trained.jpg": trained.read_bytes(), "turf/was-held.jpg": held.read_bytes()}
    corrected = write_files(tmp_path, class_files(range(20, 30), ["turf"]) | files)

    now = split(old, corrected, seed=1, seen=seen)
    assert dict(now[1]) == dict(held_out) | {held: "turf"}
    assert dict(now[0]) == dict(training) | {trained: "turf"} | dict.fromkeys(corrected.glob("*/2*"), "turf")
    assert split(old, corrected, seed=1, seen=seen_after(*now, seen)) == now  # which is how a run is resumed


def test_a_grown_folder_keeps_its_hold_out_and_adds_a_share_of_the_new_images(old, tmp_path):
    training, held_out = split(old, seed=5)
    grown = write_files(tmp_path, class_files(range(27), CLASSES))
    _, now = split(grown, seen=seen_after(training, held_out))
    assert images(now) > images(held_out)
    assert len(now) == len(held_out) + 2


def test_given_splits_stay_out_of_training_and_a_new_class_gets_a_hold_out(tmp_path):
    old = write_files(tmp_path / "old", laid_out("{split}/{label}/{seed}.jpg"))
    files = class_files(range(4, 10), ["sky"]) | {"sky/5.jpg": resaved(image("sky", 5))}
    corrected = write_files(tmp_path / "new", files | {f"new/{n}.jpg": image("turf", n) for n in range(20, 23)})
    training, held_out = split(old, corrected)
    assert {name for label, name in images(training) if label == "sky"} == set("012389")
    assert [label for _, label in held_out] == ["blé", "blé", "new", "sky", "sky", "turf", "turf"]


def test_weights_that_have_seen_everything_still_get_a_hold_out(old, caplog):
    training, held_out = split(old)
    assert split(old, seen=seen_after(training + held_out, [])) == (training, held_out)
    assert "too good" in caplog.text
