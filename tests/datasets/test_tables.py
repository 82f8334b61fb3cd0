"""Tables of paths and labels, as spreadsheets, Kaggle, Roboflow and `predict` write them."""

import os
import sys
from contextlib import chdir

import pytest

from alexserve import AlexserveError
from alexserve.cli.prediction.formats import make_format
from alexserve.console import path_text
from alexserve.datasets.contents import Reason
from alexserve.datasets.reader import open_data_set
from alexserve.engine.results import Failure, Prediction, Problem, Result
from tests.support.class_folders import TINTS
from tests.support.data_sets import ROWS, SEEDS, expected, image, laid_out, understood, write_files


def lines(pattern, splits=("train",)):
    """In reverse, since the order of rows must not matter."""
    rows = [(split, label, seed) for split, label, seed in reversed(ROWS) if split in splits]
    return "".join(
        pattern.format(split=split, label=label, name=f"{label}{seed}", hot=[int(label == each) for each in TINTS])
        for split, label, seed in rows
    )


PLAIN = "path,label\n" + lines("images/{name}.jpg,{label}\n")


@pytest.fixture
def table(tmp_path):
    write_files(tmp_path, laid_out("images/{label}{seed}.jpg"))
    return lambda content: write_files(tmp_path, {"labels.csv": content}) / "labels.csv"


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        "sep=;\n" + PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace("/", "\\"),
        PLAIN.replace("é", "e\u0301"),
        PLAIN.replace(",sky", ", Sky\xa0", 1),
        PLAIN.replace("path,label", "Datei,Art"),
        PLAIN.removeprefix("path,label\n"),
        PLAIN + PLAIN,
        "My images, June\n,,\n" + PLAIN.replace("\n", ",,\n\n") + "Total,12\n",
        ',"Class","Notes","File Name"\n' + lines('1,"{label}","a, ""b""\nc","images/{name}.jpg"\n'),
        "image_id,width,breed\n" + lines("{name},64,{label}\n"),
        "filename,label,Corrected label\n" + lines("{name}.jpg,wrong,{label}\n"),
        "filename,mask,url,label\n" + lines("{name}.jpg,all/masks/{name}.png,https://example.com/{name}.jpg,{label}\n"),
        "Width,ClassId,Path\n" + lines("64,{label},images/{name}.jpg\n"),
        PLAIN + "images/sky4.jpg,#N/A\n",
        "path,label,status\n" + lines("images/{name}.jpg,{label},valid\n"),
    ],
    ids=range(19),
)
def test_a_table_reads_as_its_class_folders(text, table):
    assert understood(table(text)) == expected("train")


def test_a_column_may_give_the_splits(table):
    text = "class id,filepaths,labels,data set\n" + lines("0,images/{name}.jpg,{label},{split}\n", SEEDS)
    assert understood(table(text.replace("val\n", "Valid\n", 1))) == expected(*SEEDS)


@pytest.mark.parametrize(
    ("heading", "train", "test"), [("phase", "train", "test"), ("is_test", 0, 1), ("is_train", 1, 0)]
)
def test_the_column_of_splits_may_have_another_name(heading, train, test, table):
    rows = lines(f"{{name}}.jpg,{{label}},{train}\n") + lines(f"{{name}}.jpg,{{label}},{test}\n", ["test"])
    assert understood(table(f"path,label,{heading}\n{rows}")) == expected("train", "test")


def test_the_paths_may_give_the_splits(tmp_path):
    rows = lines("data/{split}/{name}.jpg,{label}\n", SEEDS)
    write_files(tmp_path, laid_out("data/{split}/{label}{seed}.jpg") | {"a.csv": rows})
    assert understood(tmp_path / "a.csv") == expected(*SEEDS)


@pytest.mark.parametrize("labels", [["-1", "1"], ["HER2", "HER2-"], ["A", "a"]])
def test_a_sign_or_a_letters_case_keeps_labels_apart(labels, table):
    text = "".join(f"images/sky{seed}.jpg,{label}\n" for seed, label in enumerate(labels))
    assert [label for label, _ in understood(table(text))["train"]] == labels


def test_whole_numbers_may_have_a_point(tmp_path):
    write_files(tmp_path, {"7.png": "a", "8.png": "b", "a.csv": "id;label\n7,0;1,00\n8;2\n"})
    assert understood(tmp_path / "a.csv") == {"train": [("1", b"a"), ("2", b"b")]}


def test_roboflows_one_hot_tables_are_found(tmp_path):
    files = laid_out("{split}/{label}{seed}.jpg", val="valid") | {"README.roboflow.txt": ""}
    for split, name in zip(SEEDS, ["train", "valid", "test"], strict=True):
        rows = lines("{name}.jpg, {hot[0]}, 0, {hot[1]}, {hot[2]}\n", [split])
        files[f"{name}/_classes.csv"] = f"filename, blé, Unlabeled, sky, turf\n{rows}"
    files["train/_classes.csv"] += "both.jpg, 1, 0, 1, 0\nnone.jpg, 0, 1, 0, 0\ngone.jpg, 1, 0, 0, 0\n"
    write_files(tmp_path, files | {f"train/{name}.jpg": "" for name in ["both", "none", "unlisted"]})
    assert understood(tmp_path) == expected(*SEEDS)
    with open_data_set(tmp_path) as contents:
        reasons = [Reason.SEVERAL_LABELS, Reason.NO_LABEL, Reason.MISSING, Reason.UNLISTED]
        left_out = [path.stem for reason in reasons for path in contents.left_out[reason]]
    assert left_out == ["both", "none", "gone", "unlisted"]


@pytest.mark.parametrize("folder", ["{split}", "{split}_images", "{split}/{split}"])
def test_a_kaggle_competitions_labels_are_found(folder, tmp_path):
    tables = {
        "train.csv": "id,label\n" + lines("{name},{label}\n"),
        "test.csv": "id\n" + lines("{name}\n", ["test"]),
        "sample_submission.csv": "id,label\n" + lines("{name},sky\n", ["test"]),
    }
    write_files(tmp_path, laid_out(folder + "/{label}{seed}.jpg", val=None) | tables)
    assert understood(tmp_path) == understood(tmp_path / "train.csv") == expected("train")


@pytest.mark.skipif(sys.platform != "linux", reason="needs names of any bytes")
@pytest.mark.parametrize("form", ["csv", "wide-csv"])
def test_what_predict_wrote_reads_back_with_its_corrections(form, tmp_path):
    labels = {"=sum.jpg": "=bee()", "a\nb, c.jpg": "dog\x1b[2J", os.fsdecode(b"\xe9.jpg"): "-1", "new\\t.jpg": "wrong"}
    write_files(tmp_path / "photos", {name: image("sky", seed) for seed, name in enumerate(labels)})
    answers = [
        Result(
            filename=path_text(name),
            predictions=[Prediction(index=0, label=each, probability=0.5) for each in (label, "second")],
        )
        for name, label in labels.items()
    ]
    header, entry = make_format(form, 2, False)
    failure = Failure(filename="broken.jpg", error=Problem(code="", detail="empty"))
    text = header + "".join(map(entry, [*answers, failure]))
    write_files(tmp_path, {"results/a.csv": text.replace("wrong", "right")})
    with chdir(tmp_path / "photos"), open_data_set(tmp_path / "results/a.csv") as contents:
        assert {path.name: label for path, label in contents.examples} == labels | {"new\\t.jpg": "right"}


def test_deleting_the_wrong_row_leaves_the_next_label(table):
    text = "filename,rank,label\nimages/sky0.jpg,3,turf\nimages/sky0.jpg,2,sky\n"
    assert understood(table(text)) == {"train": [("sky", image("sky", 0))]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PLAIN.encode("cp1252"), "save it as CSV UTF-8"),
        (PLAIN.encode("utf-16"), "save it as CSV UTF-8"),
        (PLAIN + "images/sky0.jpg,turf\n", "lines 9 and 14 .* disagree"),
        (PLAIN.replace(",sky", ',"sky', 1), "never closed"),
        (PLAIN.replace("images/", "elsewhere/"), "none of the images .* 'elsewhere/turf3.jpg'"),
        ("path,label,class\nimages/sky0.jpg,a,b\n", "'label' and 'class'"),
        ("path,a,b\nimages/sky0.jpg,x,y\n", "which column"),
        ("path,label,split\nimages/sky0.jpg,a,train\nimages/sky1.jpg,a,maybe\n", "line 3 .* 'maybe'"),
        ("path,label\n", "no labelled images"),
        ("", "needs a column"),
    ],
    ids=range(10),
)
def test_an_ambiguous_table_is_refused_with_its_cause(content, cause, table):
    with pytest.raises(AlexserveError, match=cause):
        understood(table(content))
