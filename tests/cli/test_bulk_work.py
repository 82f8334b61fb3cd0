"""`alexserve predict` on many files: standard input, --output and --resume, and --sort-into."""

import csv
import json
import logging
import shutil
import subprocess
from contextlib import nullcontext

import pytest
from click.testing import CliRunner
from filelock import FileLock

from alexserve import AlexserveError, Classifier
from alexserve.cli import options, predict
from alexserve.sorting import UNSURE, label_of
from tests.support.images import photo
from tests.support.processes import ALEXSERVE, eventually, run
from tests.support.tiny_model import write_tiny_model

LABELS = ["../up", "Cat", "cat", "_unsure"]
NAMES = ["in/a/x.jpg", "in/b/X.jpg", "in/c/x.jpg", 'in/c/é, "y".jpg']


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny", LABELS)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(NAMES):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(photo(seed % 2 + seed // 3 * 2))  # a/x.jpg and c/x.jpg are identical
    return tmp_path


@pytest.fixture
def command(model, here, monkeypatch):
    """Runs it in this process, which is much quicker, and returns standard output."""
    monkeypatch.setattr(predict, "exit_on_ctrl_c", lambda: None)
    monkeypatch.setattr(options, "cleaning_up_on_ctrl_c", nullcontext)

    def call(line, stdin=None):
        arguments = ["--model", str(model), "--crops=1", *line.split()]
        return (
            CliRunner().invoke(predict.predict, arguments, stdin, catch_exceptions=False, standalone_mode=False).stdout
        )

    return call


def filenames(jsonl):
    return [json.loads(line)["filename"] for line in jsonl.splitlines()]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "listing",
    ["\n".join(NAMES), "\ufeff" + "\r\n".join(NAMES) + "\r\n\r\n", "\0".join(NAMES) + "\0", "in\nin/a\n./in/a/x.jpg\n"],
)
def test_a_dash_reads_paths(command, listing):
    assert filenames(command("- --format=jsonl", listing)) == NAMES


@pytest.mark.parametrize(
    ("piped", "cause"),
    [(photo(), "/dev/stdin"), ("in\r\n".encode("utf-16"), "UTF-8"), (b"", "no images")],
    ids=range(3),
)
def test_a_dash_says_when_it_got_no_paths(command, piped, cause):
    with pytest.raises(AlexserveError, match=cause):
        command("-", piped)


def test_wide_csv_has_a_row_for_each_image(command):
    long, wide = (list(csv.DictReader(command(f"in --format={kind}").splitlines())) for kind in ("csv", "wide-csv"))
    assert [row["filename"] for row in wide] == NAMES
    suffixes = ["", "_2", "_3", "_4"]
    assert [(row[f"label{each}"], row[f"probability{each}"][:5]) for row in wide for each in suffixes] == [
        (row["label"], row["probability"][:5]) for row in long
    ]


def test_a_log_gets_a_count(command, caplog):
    with caplog.at_level(logging.INFO, "alexserve"):
        command("in")
    assert "4 of 4 images done" in caplog.text


@pytest.mark.parametrize("kind", ["table", "jsonl", "csv", "wide-csv"])
def test_resuming_from_any_cut_gives_each_image_once(command, here, kind):
    line, output, journal = f"in --output=out --format={kind} --resume", here / "out", here / "out.progress"
    command(line)
    whole, notes = output.read_bytes(), journal.read_bytes()

    def outline(text):  # without the digits that depend on the batch
        return text.translate(None, b"0123456789")

    assert outline(whole) == outline(command(f"in --format={kind}").encode())
    last_line = whole.rindex(b"\n", 0, -1) + 1
    for end, journal_end in [(9, None), (len(whole) // 2, None), (last_line, None), (-1, None), (None, -9)]:
        output.write_bytes(whole[:end])
        journal.write_bytes(notes[:journal_end])
        command(line)
        assert outline(output.read_bytes()) == outline(whole)


def test_resuming_adds_only_new_images_however_paths_are_spelled(command, here):
    command("in/a in/b ./in/a/x.jpg --output=out.jsonl")
    command(f"{here}/in/b/../a in --output=out.jsonl --resume")
    assert filenames((here / "out.jsonl").read_text("utf-8")) == NAMES


def test_an_earlier_failure_still_counts(command, here):
    for resume in ("", "--resume"):
        with pytest.raises(AlexserveError, match="1 of 5 files"):
            command(f"in gone.jpg --output=out.jsonl {resume}")
    assert filenames((here / "out.jsonl").read_text("utf-8")) == [*NAMES, "gone.jpg"]


def test_what_would_mix_or_lose_answers_is_refused(command, here):
    def refused(arguments, cause):
        before = output.read_bytes()
        with pytest.raises(AlexserveError, match=cause):
            command(f"in --output=out.csv {arguments}")
        assert output.read_bytes() == before

    command("in/a --output=out.csv")
    output = here / "out.csv"
    assert not list(here.glob(".*.lock"))
    refused("", "already exists")
    refused(f"--resume --model={write_tiny_model(here / 'other', 'abc')}", "model version")
    refused("--resume --format=jsonl", "--format csv, not jsonl")
    refused("--resume --coverage=0.8", "--coverage 0.9, not 0.8")
    refused("--resume --sort-into=sorted", "--sort-into")
    with FileLock(here / ".out.csv.lock"):
        refused("--resume", "another alexserve")
    output.write_bytes(output.read_bytes().replace(b"Cat", b"Tiger"))
    refused("--resume", "edited")
    (here / "out.csv.progress").write_text("[]\n")
    refused("--resume", "damaged")
    (here / "out.csv.progress").unlink()
    refused("--resume", "missing")


def test_it_goes_on_after_a_real_kill(model, here):
    for number in range(300):
        (here / f"in/{number:03}.jpg").hardlink_to(here / NAMES[0])
    arguments, output = ["predict", "in", "--model", model, "--output=out.jsonl", "--resume"], here / "out.jsonl"
    with subprocess.Popen([*ALEXSERVE, *arguments], stderr=subprocess.DEVNULL) as process:
        eventually(lambda: output.exists() and output.stat().st_size)
        process.kill()
    assert "Resuming after" in run(*arguments).stderr
    assert filenames(output.read_text("utf-8")) == [f"in/{number:03}.jpg" for number in range(300)] + NAMES


@pytest.mark.parametrize("link", ["", "--link"])
def test_sorting_keeps_every_file_and_a_second_run_adds_none(command, model, here, link):
    with Classifier(model) as classifier:
        results = classifier.predict(NAMES, crops=1)
    least = min(result.probability for result in results) + 1e-4
    originals, line = contents(here / "in"), f"in --sort-into=in/sorted --min-probability={least} {link}"
    command(line)
    placed = contents(folder := here / "in/sorted")
    assert sorted(label_of(each.name) for each in folder.iterdir()) == sorted([*LABELS, UNSURE])
    assert sorted((label_of(path.parent.name), content) for path, content in placed.items()) == sorted(
        (each.label if each.probability >= least else UNSURE, (here / each.filename).read_bytes()) for each in results
    )
    assert {(folder / path).is_symlink() for path in placed} == {bool(link)}
    assert len({path.name.lower() for path in placed}) == 4

    for unsure in (folder / UNSURE).iterdir():
        shutil.move(unsure, folder / "cat")
    corrected = contents(folder)
    assert filenames(command(f"{line} --format=jsonl")) == NAMES
    assert contents(folder) == corrected
    assert originals.items() <= contents(here / "in").items()


def test_sorting_never_overwrites(command, here):
    (here / "sorted" / UNSURE).mkdir(parents=True)
    (here / "sorted" / UNSURE / "x.jpg").write_bytes(b"mine")
    command("in/a --sort-into=sorted --min-probability=1")
    assert sorted(contents(here / "sorted").values()) == sorted([b"mine", photo(0)])
