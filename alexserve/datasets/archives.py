"""Unpacking a zip or tar file. Only folders and regular files are written, inside one folder and within a limit."""

import logging
import lzma
import shutil
import tarfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Final
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from alexserve.errors import UnusableData, one_line

log = logging.getLogger(__name__)

SUFFIXES: Final = (".zip", ".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz")

_MAX_RATIO: Final = 100
_ALWAYS_ALLOWED_BYTES: Final = 256 * 2**20
_BYTES_PER_ENTRY: Final = 4096  # even an empty file or folder takes room
_MAX_DEPTH: Final = 64
_ZIP_ENCRYPTED: Final = 0x1
_ZIP_UTF8: Final = 0x800


def unpack(archive: Path, folder: Path) -> None:
    writer = _Writer(archive, folder)
    try:
        (_unzip if archive.suffix.lower() == ".zip" else _untar)(archive, writer)
    except (BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError, ValueError) as error:
        raise UnusableData(f"cannot unpack {archive}, which may be damaged or cut short: {one_line(error)}") from error


class _Writer:
    def __init__(self, archive: Path, folder: Path) -> None:
        self._archive, self._folder = archive, folder
        self._limit = max(_ALWAYS_ALLOWED_BYTES, _MAX_RATIO * archive.stat().st_size)
        self._free = shutil.disk_usage(folder).free
        self._bytes = 0
        self._folders: set[Path] = set()

    def reserve(self, size: int) -> None:
        self._bytes += max(size, 0) + _BYTES_PER_ENTRY
        if self._bytes > self._limit:
            raise UnusableData(
                f"{self._archive} unpacks to more than {_MAX_RATIO} times its size: if you trust it, unpack it yourself"
            )
        if self._bytes > self._free:
            raise UnusableData(f"there is no room to unpack {self._archive} in {self._folder}: unpack it elsewhere")

    def place(self, name: str) -> Path:
        relative = Path(name)
        path = self._folder / relative
        if ".." in relative.parts or not path.is_relative_to(self._folder):
            raise UnusableData(f"{self._archive} is unsafe: {name!r:.200} would be written outside its folder")
        if len(relative.parts) > _MAX_DEPTH:
            raise UnusableData(f"{self._archive} has folders that are nested more than {_MAX_DEPTH} deep")
        return path

    def write(self, name: str, content: IO[bytes]) -> None:
        """Reserve its size first."""
        path = self.place(name)
        if path.parent not in self._folders:
            self.reserve(_BYTES_PER_ENTRY * len(set(path.parents) - self._folders))
            self._folders.update(path.parents)
            path.parent.mkdir(parents=True, exist_ok=True)
        with content, path.open("wb") as file:
            shutil.copyfileobj(content, file)


def _unzip(path: Path, writer: _Writer) -> None:
    with ZipFile(path) as archive:
        members = {name: member for member in archive.infolist() if not (name := _zip_name(member)).endswith("/")}
        for member in members.values():
            # With these two methods, Python never inflates a member past the size that it declares.
            if member.flag_bits & _ZIP_ENCRYPTED or member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
                raise UnusableData(f"{path} is encrypted, or compressed with other than Deflate: unpack it yourself")
            writer.reserve(member.file_size)
        for name, member in members.items():
            writer.write(name, archive.open(member))


def _zip_name(member: ZipInfo) -> str:
    """macOS writes UTF-8 without saying so, and PowerShell writes backslashes."""
    name = member.filename
    if not member.flag_bits & _ZIP_UTF8:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _untar(path: Path, writer: _Writer) -> None:
    class CountedHeader(tarfile.TarInfo):
        """tarfile reads long names and attributes into memory unasked. This is its hook for subclasses."""

        def _proc_member(self, archive: tarfile.TarFile) -> Any:
            writer.reserve(0 if self.isreg() else self.size)
            return super()._proc_member(archive)  # type: ignore[misc]

    with tarfile.open(path, tarinfo=CountedHeader) as archive:
        for member in archive:
            if member.isreg() and (content := archive.extractfile(member)):
                writer.reserve(member.size)
                writer.write(member.name, content)
            elif member.islnk():  # a second name for an earlier file
                writer.reserve((original := writer.place(member.linkname)).stat().st_size)
                writer.write(member.name, original.open("rb"))
            elif not member.isdir():
                log.warning("Skipping %s in %s: links, pipes and devices are not unpacked", member.name, path)
