from pathlib import PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alexserve.engine.results import Prediction, Result
from alexserve.sorting import UNSURE, folded, folder_name, folder_names, is_unsure, label_of

PIECES = [*"aAeé/\\.% :\n\0\ud800ß\u0131", "e\u0301", "ss", "I", "2F", "41", "con", "NUL", "_unsure", "_UNSURE"]
LABELS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)


@pytest.mark.parametrize("label", ["roses", "Great Dane", "chat noir é", "50% off", "St. Bernard", "猫", "console"])
def test_an_ordinary_label_is_its_own_folder(label):
    assert folder_name(label, [label, "other"]) == label_of(label) == label


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("AC/DC", "AC%2FDC"),
        ("..", "%2E%2E"),
        ("etc.", "etc%2E"),
        ("aux.txt", "%61ux.txt"),
        ("_Unsure", "%5FUnsure"),
        ("AC%2FDC", "AC%252FDC"),
    ],
)
def test_what_is_unsafe_is_escaped(label, name):
    assert (folder_name(label), label_of(name)) == (name, label)


@given(st.sets(LABELS, max_size=30))
def test_labels_get_safe_folders_of_their_own_and_come_back(labels):
    labels |= {label.upper() for label in labels}
    names = folder_names(labels)
    assert names == {label: folder_name(label, labels) for label in labels}
    assert len({folded(name) for name in [*names.values(), UNSURE]}) == len(labels) + 1
    for label, name in names.items():
        assert PureWindowsPath(name).parts == (name,) == (name.strip(". "),)
        assert name.isprintable()
        assert name.split(".")[0].strip().lower() not in ("con", "nul")
        assert label_of(name) == label


def test_long_and_empty_labels_get_folders(tmp_path):
    for label in ["", "猫" * 200, "猫" * 201, "/" * 100]:
        (tmp_path / folder_name(label)).mkdir()
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("name", ["a%20b", "100%ff", "a%2fb"])
def test_a_name_from_elsewhere_is_not_decoded(name):
    assert label_of(name) == name


@pytest.mark.parametrize(
    ("probability", "unfamiliar", "expected"), [(0.7, None, False), (0.69, False, True), (1, True, True)]
)
def test_unsure_means_unlikely_or_unfamiliar(probability, unfamiliar, expected):
    predictions = [Prediction(index=0, label="a", probability=probability)]
    assert is_unsure(Result(filename=None, predictions=predictions, unfamiliar=unfamiliar), 0.7) is expected
