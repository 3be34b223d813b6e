"""Opens a directory, a zip, a tar or an LMDB database as a `Source`."""

from pathlib import Path

from aliasfree.data.base import Source
from aliasfree.data.directory import DirectorySource
from aliasfree.data.lmdb_source import LmdbSource, is_lmdb
from aliasfree.data.tar_source import TAR_SUFFIXES, TarSource
from aliasfree.data.zip_source import ZipSource
from dnnlib.errors import UserError

VIDEO_SUFFIXES = (
    ".avi",
    ".flv",
    ".m2ts",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mpeg",
    ".mpg",
    ".mts",
    ".ts",
    ".webm",
    ".wmv",
)


def is_archive_name(path: Path) -> bool:
    return path.name.lower().endswith((".zip", *TAR_SUFFIXES))


def is_video_name(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def open_source(path: Path, zip_encoding: str | None = None) -> Source:
    if not (path.is_dir() or path.is_file()):
        raise UserError(f"The data set {path} does not exist. Give a directory, a zip or a tar of images.")
    is_tar = path.name.lower().endswith(TAR_SUFFIXES)
    if zip_encoding is not None:
        if path.is_dir() or is_tar:
            raise UserError(f"`zip_encoding` applies only to a zip, and {path} is not one. Omit it.")
        try:
            "a".encode(zip_encoding)
        except (LookupError, ValueError):
            raise UserError(f"`zip_encoding={zip_encoding}` is not a text encoding. Give one such as cp932.") from None
    if path.is_dir():
        return LmdbSource(path) if is_lmdb(path) else DirectorySource(path)
    if is_video_name(path):
        raise UserError(f"{path} is a video. Convert it first, with dataset-tool or `convert_dataset`.")
    return TarSource(path) if is_tar else ZipSource(path, zip_encoding)
