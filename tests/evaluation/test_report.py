"""The HTML report in a real Chromium, and the table and JSON that go with it."""

import json
import os
import re
import sys
from datetime import datetime, timedelta
from io import BytesIO
from types import SimpleNamespace

import pytest
from pypdf import PdfReader

from alexserve.evaluation import terminal
from alexserve.evaluation.summary import Summary
from alexserve.manifest import read_manifest
from tests.support.browser import chromium
from tests.support.images import photo
from tests.support.processes import run
from tests.support.tiny_model import write_tiny_model

LONG_NAME = "Longest" + "w" * 140 + "End"
CLASSES = [LONG_NAME, *(f"kind {number:02}" for number in range(1, 45))]
ABSENT = ["absent one", "absent two"]
ODD_NAME = os.fsdecode(b"latin-\xe9.txt") if sys.platform == "linux" else "latin.txt"

# Whatever is wider than the window, or has content that it hides or scrolls.
CLIPPED = """() => [...document.querySelectorAll("body *:not(svg *)")].filter(element => {
    const {left, right} = element.getBoundingClientRect();
    const hides = element.tagName != "IMG" && getComputedStyle(element).overflow != "visible";
    const spills = element.clientWidth && element.scrollWidth > element.clientWidth + 1;
    return left < 0 || right > document.documentElement.clientWidth || spills || hides;
}).map(element => element.outerHTML.slice(0, 80))"""


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def evaluated(browser, data, *options):
    done = run("evaluate", data, "--json", "--report", report := data.parent / "report.html", *options)
    assert done.returncode == 0, done.stderr
    page = browser.new_page()
    page.goto(report.as_uri())
    table = "\n".join(terminal.lines(Summary.model_validate_json(done.stdout)))
    return SimpleNamespace(
        data=data, page=page, text=page.inner_text("body"), table=table, json=json.loads(done.stdout)
    )


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def many(browser, tmp_path_factory):
    """45 classes, an uncalibrated model, and some of each thing that can be left out."""
    folder = tmp_path_factory.mktemp("many")
    model = write_tiny_model(folder / f"model-{LONG_NAME}", [*CLASSES, *ABSENT])
    files = {f"val/{name}/deep/{number}.jpg": photo(number, (64, 64)) for number, name in enumerate(CLASSES)}
    files |= {f"val/weeds/{number}.jpg": photo() for number in range(3)}
    files |= {"val/loose.jpg": photo(), "train/kind 01/0.jpg": photo(), "val/absent one/broken.jpg": b"?"}
    files |= {f"val/kind 02/{name}": b"?" for name in ["a.CR2", "b.cr2", ODD_NAME]}
    return evaluated(browser, write_files(folder / "survey", files), "--model", model)


@pytest.fixture(scope="module")
def few(browser, tmp_path_factory):
    """The built-in model, with other images."""
    folder = tmp_path_factory.mktemp("few")
    names = ["daisy", "dandelion", "roses", "sunflowers", "tulips"]
    data = write_files(folder / "data", {f"{names[seed % 5]}/{seed}.jpg": photo(seed) for seed in range(10)})
    other = write_files(folder / "other", {"a/b.jpg": photo(20), "c.jpg": photo(21), "bad.png": b"?", "d.svg": b"?"})
    return evaluated(browser, data, "--other", other)


def rows(page, table):
    return page.eval_on_selector_all(
        f"{table} tbody tr", "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    )


def squeezed(text):
    return "".join(text.split())


def test_it_says_which_data_model_and_date(many):
    model = many.data.parent / f"model-{LONG_NAME}"
    digest, date = read_manifest(model).onnx_sha256, datetime.fromisoformat(many.json["date"])
    assert abs(datetime.now().astimezone() - date) < timedelta(hours=1)
    facts = [many.json[name] for name in ("data", "split", "model_folder", "model_sha256")]
    assert facts == [str(many.data), "val", str(model), digest]
    for fact in (f"{many.data}: 45 images of 45 classes in val/", str(model), digest[:12], f"{date:%Y-%m-%d %H:%M}"):
        assert fact in many.page.inner_text("dl")
        assert fact in many.table


def test_it_names_all_that_was_left_out(many):
    expected = {
        "classes_without_images": ABSENT,
        "unmatched_folders": ["weeds"],
        "unmatched_images": {"weeds": 3},
        "outside_split": ["train"],
        "loose_files": ["val/loose.jpg"],
    }
    assert {name: many.json[name] for name in expected} == expected
    assert len(many.json["unsupported_files"]) == 3
    named = [*ABSENT, "weeds (3 images)", "val/loose.jpg", ".cr2 (2): val/kind 02/a.CR2", ".txt (1)"]
    for entry in [*named, "absent one/broken.jpg: "]:
        assert entry in many.page.inner_text("#left-out")
        assert entry in many.table.partition("Left out")[2]
    assert "Not used train\n" in many.table
    assert "Files in formats that are not read: 3" in many.page.inner_text("dl")


@pytest.mark.parametrize("paper", ["A4", "A5"])
def test_printing_loses_nothing(many, paper):
    sheets = PdfReader(BytesIO(many.page.pdf(format=paper))).pages
    printed = squeezed("".join(sheet.extract_text() for sheet in sheets))
    wanted = [*rows(many.page, "#classes"), *rows(many.page, "#matrix")]
    wanted += many.page.locator("p, li, dd, figcaption, h2, h3").all_inner_texts()
    assert len(rows(many.page, "#classes")) == 45
    assert [each for each in wanted if squeezed("".join(each)) not in printed] == []
    assert sum(len(sheet.images) for sheet in sheets) >= 24


@pytest.mark.parametrize("width", [320, 375, 700, 920, 1280])
def test_nothing_is_clipped(many, few, width):
    for page in (many.page, few.page):
        usual = page.viewport_size
        page.set_viewport_size({"width": width, "height": 800})
        clipped, matrix = page.evaluate(CLIPPED), page.inner_text("#matrix")
        page.set_viewport_size(usual)
        assert clipped == []
        assert (LONG_NAME if page is many.page else "sunflowers") in matrix


def test_on_a_phone_a_wide_matrix_lists_each_rows_answers(many):
    mistake = next(each for each in many.json["mistakes"] if each["label"] == many.json["classes"][0]["label"])
    usual = many.page.viewport_size
    many.page.set_viewport_size({"width": 375, "height": 800})
    first_row = [cell for cell in rows(many.page, "#matrix")[0] if cell]
    many.page.set_viewport_size(usual)
    assert first_row == [mistake["label"], f"{mistake['predicted']}: 1"]


def test_the_worst_classes_are_in_the_matrix(many):
    matrix = rows(many.page, "#matrix")
    assert [row[0].partition(" ")[2] for row in matrix[:20]] == [each["label"] for each in many.json["classes"][:20]]
    assert all(sum(int(cell or 0) for cell in row[1:]) == 1 for row in matrix[:20])


def test_a_mistake_shows_its_path_and_the_json_has_them_all(many):
    mistakes = many.json["mistakes"]
    assert len(mistakes) == round(45 * (1 - many.json["top1"])) > 24
    assert [each["path"] for each in mistakes] == [
        f"val/{each['label']}/deep/{CLASSES.index(each['label'])}.jpg"
        for each in sorted(mistakes, key=lambda each: -each["probability"])
    ]
    assert many.page.locator("#mistakes small").all_inner_texts() == [each["path"] for each in mistakes[:24]]
    assert f"24 of {len(mistakes)} mistakes" in many.text
    assert mistakes[0]["path"] in many.table


def test_the_figures_are_the_same_in_all_three(few):
    def both(scores, field, style):
        return [format(scores[crops][field], style) for crops in ("centre_crop", "ten_crop")]

    for row in [
        ["balanced accuracy", *both(few.json, "balanced_accuracy", ".1%")],
        ["macro-F1", *both(few.json, "macro_f1", ".3f")],
        ["other images called unfamiliar", *both(few.json["other"], "unfamiliar", ".1%")],
        ["AUROC of novelty", *both(few.json["other"], "auroc", ".4f")],
    ]:
        assert row in rows(few.page, "#figures")
        assert re.search(" +".join(row), few.table)
    for each, row in zip(few.json["classes"], rows(few.page, "#classes"), strict=True):
        top1, precision, coverage = (
            "-" if each[name] is None else f"{each[name]:.1%}" for name in ("top1", "precision", "coverage")
        )
        assert row == [each["label"], "2", top1, "", precision, coverage]
        assert re.search(f"{top1} +{precision} +{coverage} +2  {each['label']}", few.table)
    for fact in (f"{few.data.parent / 'other'}: 2 images", "bad.png", "d.svg"):
        assert fact in few.text
        assert fact in few.table


def test_a_sentence_says_what_a_threshold_answers(few):
    threshold, answered, accuracy = few.json["thresholds"][-1].values()
    wrong = sum(each["probability"] >= threshold for each in few.json["mistakes"])
    assert accuracy == pytest.approx(1 - wrong / (10 * answered))
    sentence = f"A threshold of {threshold:.3f} answers {answered:.1%} of the images, with {accuracy:.1%} accuracy."
    assert sentence in few.text
    assert sentence in few.table


def test_top_5_is_shown_only_for_many_classes(many, few):
    assert ["top-5" in text for text in (many.text, many.table, few.text, few.table)] == [True, True, False, False]
    assert few.json["top5"] == 1
