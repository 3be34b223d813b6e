"""Lists and validates a zip's members, in a form that can be cached."""

import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from aliasfree.data.archive import check_expansion, select_members
from aliasfree.data.errors import DECODE_ERRORS, is_io_error
from aliasfree.data.names import check_file_count
from dnnlib.errors import UserError

_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
# In Shift JIS, GBK and Big5, the byte of a backslash can be the second half of a character.
_UNAMBIGUOUS_BACKSLASH = re.compile(r"(?<![^\x00-\x7f])\\")

type MemberValues = tuple[int, int, int, int, int, int, str, bool]  # The fields of a `Member`.


class Member(NamedTuple):
    size: int
    crc: int
    header_offset: int
    compressed_size: int
    method: int
    flags: int
    stored_name: str
    has_known_encoding: bool

    def to_info(self) -> zipfile.ZipInfo:
        info = zipfile.ZipInfo(self.stored_name)
        info.file_size, info.CRC, info.header_offset, info.compress_size, info.compress_type, info.flag_bits = self[:6]
        return info


class UnlistedZipFile(zipfile.ZipFile):
    """Opens members by their `ZipInfo`, without parsing the central directory."""

    def _RealGetContents(self) -> None:
        pass


def list_members(path: Path, name_encoding: str | None) -> dict[str, MemberValues]:
    """`name_encoding` is the code page of the names that are not marked as UTF-8."""
    infos, archive_bytes = _read_central_directory(path, name_encoding), path.stat().st_size
    check_file_count(path, len(infos))
    members: dict[str, Member] = {}
    for info in infos:
        name, has_known_encoding = _decode_name(info, name_encoding)
        location = info.header_offset, info.compress_size, info.compress_type, info.flag_bits
        members[name] = Member(info.file_size, info.CRC, *location, info.orig_filename, has_known_encoding)
    check_expansion(path, archive_bytes, sum(member.size for member in members.values()))
    if any(member.compressed_size > archive_bytes for member in members.values()):
        raise UserError(f"{path} lists a member that is larger than the archive. Give a complete archive of images.")
    members = select_members(members)
    if any(member.flags & _ENCRYPTED_FLAG for member in members.values()):
        raise UserError(f"{path} is encrypted. Unpack it, and give the directory.")
    return dict(members)


def _read_central_directory(path: Path, name_encoding: str | None) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(path, metadata_encoding=name_encoding) as archive:
            return archive.infolist()
    except DECODE_ERRORS as error:
        if is_io_error(error):
            raise
        if name_encoding and isinstance(error, UnicodeError):
            raise UserError(f"The names in {path} are not {name_encoding}. Give another `zip_encoding`.") from error
        raise UserError(
            f"{path} is not a zip or a tar, or it is truncated. Give a directory or a complete archive of images."
        ) from error


def _decode_name(info: zipfile.ZipInfo, name_encoding: str | None) -> tuple[str, bool]:
    """The normalized name, and whether its encoding is known."""
    name = info.filename
    if not (info.flag_bits & _UTF8_FLAG or name_encoding or name.isascii() or name != info.orig_filename):
        try:  # Info-ZIP and macOS write UTF-8 without the flag.
            name = name.encode("cp437").decode()
        except UnicodeError:
            name = _UNAMBIGUOUS_BACKSLASH.sub("/", name) if "/" in name else name.replace("\\", "/")
            return name.removeprefix("./"), False
    return name.replace("\\", "/").removeprefix("./"), True
