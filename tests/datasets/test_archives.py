import shutil
import tarfile
from io import BytesIO
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZipFile

import pytest

from alexserve import AlexserveError
from alexserve.datasets import archives
from alexserve.datasets.reader import open_data_set
from tests.support.data_sets import SEEDS, expected, laid_out, understood, write_files

FILES = laid_out("scenes/{split}/{label}/{seed}.jpg")


def write_zip(path, files, method=ZIP_DEFLATED):
    with ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def write_tar(path, files, **attributes):
    """`attributes` are those of the first member."""
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            while attributes:
                setattr(member, *attributes.popitem())
            archive.addfile(member, BytesIO(content))
    return path


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_reads_as_its_folder_and_leaves_nothing_behind(kind, tmp_path):
    folder = write_files(tmp_path / "files", FILES | {"__MACOSX/scenes/train/sky/._0.jpg": ""})
    archive = tmp_path / shutil.make_archive(tmp_path / "data", kind, folder)
    assert understood(archive) == expected(*SEEDS)
    with open_data_set(archive, scratch=tmp_path) as contents:
        assert contents.in_source(contents.splits["val"][0].path) == archive / "scenes/val/blé/4.jpg"
    assert set(tmp_path.iterdir()) == {folder, archive}


@pytest.mark.parametrize("name", ["ble\u0301".encode(), "blé".encode("cp437")], ids=["macOS", "Windows"])
def test_a_zip_need_not_say_how_its_names_are_encoded(name, tmp_path):
    files = {each.replace("blé", "Q" * len(name)).replace("/", "\\"): content for each, content in FILES.items()}
    archive = write_zip(tmp_path / "data.ZIP", files)
    archive.write_bytes(archive.read_bytes().replace(b"\\" + b"Q" * len(name), b"\\" + name))
    assert understood(archive) == expected(*SEEDS)


@pytest.mark.parametrize(("write", "suffix"), [(write_zip, "zip"), (write_tar, "tgz")])
@pytest.mark.parametrize("name", ["../../escaped.jpg", "a/../../../escaped.jpg", "{}/escaped.jpg"])
def test_nothing_is_written_outside(write, suffix, name, tmp_path):
    archive = write(tmp_path / f"data.{suffix}", {name.format(tmp_path): b"?"})
    with pytest.raises(AlexserveError, match="outside its folder"), open_data_set(archive, scratch=tmp_path):
        pass
    assert list(tmp_path.iterdir()) == [archive]


def test_links_cannot_lead_outside(tmp_path, caplog):
    (outside := tmp_path / "outside").mkdir()
    files = {"link": b"", "link/escaped.txt": b"?"} | FILES
    archive = write_tar(tmp_path / "a.tgz", files, type=tarfile.SYMTYPE, linkname=str(outside))
    assert understood(archive) == expected(*SEEDS)
    assert (list(outside.iterdir()), "Skipping link" in caplog.text) == ([], True)
    with pytest.raises(AlexserveError, match="outside its folder"):
        understood(write_tar(tmp_path / "b.tgz", {"a/0.jpg": b""}, type=tarfile.LNKTYPE, linkname=str(archive)))


def test_a_hard_link_is_a_copy(tmp_path):
    folder = write_files(tmp_path / "files", FILES)
    (folder / "scenes/val/sky/9.jpg").hardlink_to(folder / "scenes/train/sky/0.jpg")
    assert understood(tmp_path / shutil.make_archive(tmp_path / "data", "tar", folder)) == understood(folder)


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_zip(folder / "a.zip", {"a/0.bmp": bytes(2**22)}),
        lambda folder: write_zip(folder / "a.zip", {f"{n}/{'a/' * 60}0.jpg": b"" for n in range(20)}),
        lambda folder: write_tar(folder / "a.tgz", {"a/0.bmp": bytes(2**22)}),
        lambda folder: write_tar(folder / "a.tgz", {"a/0.jpg": b""}, pax_headers={"comment": "0" * 2**22}),
        lambda folder: write_tar(folder / "a.tgz", {f"a/{n}": b"" for n in range(2000)}),
    ],
    ids=["zip", "many folders", "tar", "tar header", "many files"],
)
def test_an_archive_cannot_inflate_without_limit(write, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED_BYTES", 2**20)
    with pytest.raises(AlexserveError, match="more than 100 times its size"):
        understood(write(tmp_path))


def test_what_cannot_be_unpacked_is_explained(tmp_path):
    for archive in (write_zip(tmp_path / "a.zip", FILES), write_tar(tmp_path / "a.tgz", FILES)):
        archive.write_bytes(archive.read_bytes()[:9000])
        with pytest.raises(AlexserveError, match="cut short"):
            understood(archive)
    with pytest.raises(AlexserveError, match="other than Deflate"):
        understood(write_zip(tmp_path / "b.zip", FILES, ZIP_BZIP2))
    with pytest.raises(AlexserveError, match="Save a spreadsheet as CSV"):
        understood(write_zip(tmp_path / "labels.xlsx", {}))
