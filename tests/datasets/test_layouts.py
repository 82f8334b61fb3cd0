"""Folders as Kaggle, Roboflow, a NAS, Windows and macOS leave them."""

import os
import sys
import unicodedata

import pytest

from alexserve import AlexserveError
from alexserve.datasets.description import describe
from alexserve.datasets.reader import open_data_set, open_held_out
from alexserve.sorting import folder_name
from tests.support.class_folders import TINTS
from tests.support.data_sets import SEEDS, class_files, expected, image, laid_out, understood, write_files

CLEAN = "{split}/{label}/{seed}.jpg"
STRAY = image("sky", 99)
posix = pytest.mark.skipif(sys.platform != "linux", reason="needs links, and names of any bytes")


def description(source, caplog):
    caplog.set_level("INFO", "alexserve")
    with open_data_set(source) as contents:
        describe(contents)
    return caplog.text


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        (CLEAN, "train val test"),
        (CLEAN, "train valid test"),
        (CLEAN, "Training Validation Testing"),
        (CLEAN, "TRAIN DEV TEST"),
        (CLEAN, "training_set validation_set test_set"),
        (CLEAN, "TrainData ValData TestData"),
        (CLEAN, "train2017 val2017 test2017"),
        ("{split}/{split}/{label}/{seed}.jpg", "seg_train seg_val seg_test"),
        ("{split}/{split}/{label}/{seed}.jpg", "train valid test"),
        ("archive/scenes/{split}/images/{label}/{seed}.jpg", "train val test"),
        ("{split}/{label}/images/{seed}.jpg", "train val test"),
        ("{label}/{split}/{seed}.jpg", "train val test"),
    ],
)
def test_splits_are_found_under_their_usual_names(pattern, names, tmp_path):
    files = laid_out(pattern, **dict(zip(SEEDS, names.split(), strict=True)))
    assert understood(write_files(tmp_path, files)) == expected(*SEEDS)


@pytest.mark.parametrize("pattern", ["{label}/{seed}.jpg", "101_Objects/{label}/{seed}.jpg", CLEAN])
def test_class_folders_may_be_wrapped(pattern, tmp_path):
    files = laid_out(pattern, val=None, test=None) | {"README.txt": ""}
    assert understood(write_files(tmp_path, files)) == expected("train")


@pytest.mark.parametrize("unlabelled", ["seg_pred/seg_pred", "single_prediction", "test1/test1", "unlabeled"])
def test_unlabelled_images_beside_the_splits_are_named(unlabelled, tmp_path, caplog):
    files = laid_out("{split}/{split}/{label}/{seed}.jpg", train="seg_train", val=None, test="seg_test")
    write_files(tmp_path, files | {f"{unlabelled}/0.jpg": STRAY})
    assert understood(tmp_path) == expected("train", "test")
    text = description(tmp_path, caplog)
    assert "seg_train, a training split, has 12 images of 3 classes: blé (4), sky (4), turf (4)" in text
    assert f"(1): {unlabelled}\n" in text.replace("seg_pred\n", "seg_pred/seg_pred\n")


@pytest.mark.parametrize("folder", ["val/images", "test/unknown", "train/Unlabeled"])
def test_a_folder_that_stands_for_no_label_is_no_class(folder, tmp_path, caplog):
    write_files(tmp_path, laid_out(CLEAN, val=None, test=None) | {f"{folder}/0.jpg": STRAY})
    assert understood(tmp_path) == expected("train")
    assert "images with no labels (1)" in description(tmp_path, caplog)


def test_a_second_copy_of_the_classes_is_no_class(tmp_path, caplog):
    for folder in (tmp_path, tmp_path / "flowers"):
        write_files(folder, class_files(SEEDS["train"]))
    assert understood(tmp_path) == expected("train")
    assert "once more (1): flowers" in description(tmp_path, caplog)


def test_a_table_without_labels_does_not_hide_the_layout(tmp_path):
    write_files(tmp_path, laid_out("cars/cars/" + CLEAN) | {"names.csv": "a\nb\n", "boxes.csv": "0.jpg,1,2,3,4\n"})
    assert understood(tmp_path) == expected(*SEEDS)


def test_classes_with_nearly_one_name_are_pointed_out(tmp_path, caplog):
    write_files(tmp_path, {f"{name}/0.jpg": STRAY for name in ["sea lion", "sea_lion", "seal"]})
    assert "nearly the same: 'sea lion', 'sea_lion'\n" in description(tmp_path, caplog)


def test_an_unlabelled_test_split_shows_that_train_is_a_split(tmp_path):
    write_files(tmp_path, laid_out(CLEAN, val=None, test=None) | {"test/0.jpg": STRAY, "sample/0.jpg": STRAY})
    assert understood(tmp_path) == expected("train")


@pytest.mark.parametrize(
    "classes",
    [
        ["bus", "train"],
        ["freight_train", "passenger_train"],
        ["bus", "test", "train"],
        ["invalid/june", "valid/june"],
        ["barn/a", "bridge/a", "cave/a", "test_tube/a", "train_station/platform", "train_station/hall"],
    ],
)
def test_classes_may_sound_like_splits(classes, tmp_path):
    write_files(tmp_path, {f"{name}/0.jpg": STRAY for name in classes})
    assert {label for label, _ in understood(tmp_path)["train"]} == {name.partition("/")[0] for name in classes}


def test_known_classes_may_all_have_the_same_subfolders(tmp_path):
    write_files(tmp_path, laid_out("{label}/day {seed}/0.jpg", val=None, test=None))
    assert understood(tmp_path, list(TINTS)) == expected("train")


def test_a_lone_class_with_subfolders_is_no_wrapper(tmp_path):
    write_files(tmp_path, laid_out(CLEAN, val=None, test=None) | {"val/sky/june/0.jpg": STRAY})
    assert understood(tmp_path)["val"] == understood(tmp_path / "val", list(TINTS))["train"] == [("sky", STRAY)]


@pytest.mark.parametrize(
    "junk",
    [
        "train/sky/@eaDir/0.jpg/SYNOPHOTO_THUMB_M.jpg",
        "train/#recycle/0.jpg",
        "$RECYCLE.BIN/S-1/$R1.jpg",
        "train/@Transcode/0.jpg",
    ],
)
def test_system_folders_are_named_and_left_out(junk, tmp_path, caplog):
    write_files(tmp_path, laid_out(CLEAN) | {junk: STRAY, "train/sky/._0.jpg": "", "__MACOSX/train/a/0.jpg": ""})
    assert understood(tmp_path) == expected(*SEEDS)
    assert next(part for part in junk.split("/") if part[0] in "@#$") in description(tmp_path, caplog)


def test_a_class_in_a_format_that_is_not_read_is_named(tmp_path, caplog):
    write_files(tmp_path, class_files(range(2)) | {"signs/0.ppm": "P6", "maps/0.jp2": "?"})
    text = description(tmp_path, caplog)
    assert all(each in text for each in ["is read (2): maps, signs", ".ppm (1): signs/0.ppm", ".jp2 (1)"])


@posix
def test_names_in_an_old_encoding_stay_apart(tmp_path, caplog):
    names = [os.fsdecode(name.encode("cp1251")) for name in ["кот", "пёс", "лиса", "волк"]]
    write_files(tmp_path, {f"{name}/0.jpg": STRAY for name in names})
    assert len({label for label, _ in understood(tmp_path)["train"]}) == 4
    assert "not UTF-8" in caplog.text


def test_accents_from_macos_are_composed(tmp_path):
    files = {unicodedata.normalize("NFD", name): content for name, content in laid_out(CLEAN).items()}
    assert understood(write_files(tmp_path, files)) == expected(*SEEDS)


@posix
@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("train/sky/up", ".."),
        ("train/sky/up", "../.."),
        ("train/sky/up", "../../.."),
        ("train/sky/more", "../turf"),
        ("train/sky/more", "../../val"),
        ("train/alias", "turf"),
        ("train/self", "."),
    ],
)
def test_a_link_never_lists_an_image_twice(link, target, tmp_path, caplog):
    data = write_files(tmp_path / "data", laid_out(CLEAN))
    (data / link).symlink_to(target)
    assert understood(data) == expected(*SEEDS)
    assert f"listed elsewhere (1): {link}" in description(data, caplog)


@posix
def test_classes_may_be_links_to_elsewhere(tmp_path):
    store = write_files(tmp_path / "store", class_files(SEEDS["train"]))
    (store / "sky/up").symlink_to("..")
    (data := tmp_path / "data").mkdir()
    for label in TINTS:
        (data / label).symlink_to(store / label)
    assert understood(data) == expected("train")


def test_a_folder_sorted_for_review_gives_its_labels_back(tmp_path):
    files = {f"{folder_name(label)}/0.jpg": STRAY for label in ["a/b", "_unsure"]}
    write_files(tmp_path, files | {"a%2Fb/0.json": "{}", "_unsure/1.jpg": image("sky", 1)})
    assert understood(tmp_path) == {"train": [("_unsure", STRAY), ("a/b", STRAY)]}


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["train", "test"], "look like splits"),
        (["train/train", "test1/test1"], "look like splits"),
        (["bus", "train/steam", "train/diesel"], "could be a split, or a class like bus"),
        (["train/a", "train/b", "val/a", "valid/a"], "val and valid .* could each be"),
        (["v1/train/a", "v1/train/b", "v2/train/a", "v2/train/b"], "v1 .* looks like a data set"),
        (["plants/plants/train/a", "plants/plants/train/b", "test/test"], "plants .* looks like a data set"),
        (["valid/june", "valid/july", "invalid"], "could be a split, or a class like invalid"),
        (["train/images", "valid/images"], "no labelled images"),
        ([f"{style}/{label}" for style in ("photo", "sketch") for label in "abc"], "subfolders a, b, c. If those"),
        (["raw/a", "raw/b", "test_images", "samples"], "raw .* looks like a data set"),
        (["."], "no labelled images"),
    ],
)
def test_an_ambiguous_layout_is_refused_with_its_cause(folders, cause, tmp_path):
    with pytest.raises(AlexserveError, match=cause):
        understood(write_files(tmp_path, {f"{name}/0.jpg": STRAY for name in folders}))


@pytest.mark.parametrize(
    ("val", "asked", "chosen"),
    [("Valid", None, "Valid"), (None, None, "seg_test"), ("Valid", "test", "seg_test"), ("Valid", "val", "Valid")],
)
def test_the_validation_split_is_held_out_unless_another_is_named(val, asked, chosen, tmp_path):
    with open_held_out(write_files(tmp_path, laid_out(CLEAN, val=val, test="seg_test")), split=asked) as contents:
        assert list(contents.splits) == [chosen]


def test_a_missing_split_is_refused(tmp_path):
    write_files(tmp_path, laid_out(CLEAN, val=None))
    for source, cause in [(tmp_path, "it has test, train"), (tmp_path / "train", "it has no splits")]:
        with pytest.raises(AlexserveError, match=cause), open_held_out(source, split="val"):
            pass
