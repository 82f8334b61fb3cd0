"""Labels files as people have them."""

import pytest

from alexserve.errors import InvalidRequest
from alexserve.labels import read_labels

NAMES = ("tench", "great white shark", "café")
IDS = ("n01440764", "n01484850", "n07920052")


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "labels").write_bytes(text.encode())
        return read_labels(tmp_path / "labels", 3)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "\ufefftench\r\ngreat white shark \r\n\r\ncafé\r\n",
        "0 tench\n1 great white shark\n2 café",
        "1. tench\n2. great white shark\n3. café",
        "2:café\n0:tench\n1:great white shark",
        "0,tench\n1,great white shark\n2,café",
        "0\ttench\n1\tgreat white shark\n2\tcafé",
        "0 - tench\n1 - great white shark\n2 - café",
        'id,name\n0,"tench"\n1,"great white shark"\n2,"café"',
        "café,2\ntench,0\ngreat white shark,1",
        "0: 'tench',\n1: 'great white shark',\n2: 'café'",
        '{"café": "2", "tench": "0", "great white shark": "1"}',
        '{"0": ["a", "tench"], "1": ["b", "great white shark"], "2": ["c", "café"]}',
        '["tench", "great white shark", "caf\\u00e9"]',
        '{"2": "café",\n"0": "tench",\n"1": "great white shark"}\n',
        '{"café": 2, "tench": 0, "great white shark": 1}',
        '{"size": 3, "id2label": {"0": "tench", "1": "great white shark", "2": "café"}}',
        "{0: 'tench',\n 1: 'great white shark',\n 2: 'café'}",
    ],
)
def test_every_form_gives_the_same_labels(text, read):
    assert read(text) == (NAMES, ())


@pytest.mark.parametrize(
    "text",
    [
        "n01440764 449 tench\nn01484850 442 great white shark\nn07920052 947 café",
        "n01440764 tench, Tinca tinca\nn01484850 great white shark, man-eater\nn07920052 café",
        '{"0": ["n01440764", "tench"], "1": ["n01484850", "great white shark"], "2": ["n07920052", "café"]}',
    ],
)
def test_synsets_give_their_ids_too(text, read):
    assert read(text) == (NAMES, IDS)


@pytest.mark.parametrize(
    "labels",
    [("0", "1", "2"), ("1 star", "2 stars", "3 stars"), ("5 cents", "1 euro", "2 pounds"), ("[none]", "a", "[b]"), IDS],
)
def test_labels_that_only_look_like_another_form_stay_whole(labels, read):
    assert read("\n".join(labels)).names == labels


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"0": "a",\n"1": "b",\n"2": "c"', "not valid JSON"),
        ('{"0": "a", "1": "b", "5": "c"}', "no gaps"),
        ('["a", null, "c"]', "None is not a label"),
        ('{"a": "b", "c": "d", "e": "f"}', "must map class indices"),
        ('["a", "b"]', "2 labels.*3 outputs"),
        ("", "0 labels"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, cause, read):
    with pytest.raises(InvalidRequest, match=cause):
        read(text)
