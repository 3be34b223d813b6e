"""Finds a source's labels, in `dataset.json` or in the names of subdirectories."""

import re
from collections.abc import Collection, Iterable

from aliasfree.data.base import Source
from aliasfree.data.labels import Labels, index_class_names
from aliasfree.data.manifest import read_manifest_labels
from aliasfree.data.names import MANIFEST, canonicalize_name, find_common_directory, get_directory
from aliasfree.networks.config import MAX_LABEL_WIDTH
from dnnlib.errors import UserError

LABELS_VERSION = 1  # Increment when the same files give other labels. It is part of a cache key.
_SPLIT_NAME = re.compile(
    r"(?:.*[-_. ])?(train|test|val|dev|eval|holdout|pred)(?:ing|id|idation|uation)?(?:[-_. ]?(?:set|data|images|\d+))?",
    re.I,
)


def read_labels(source: Source, indices: Iterable[int] | None = None, *, literal: bool = False) -> Labels | None:
    """The labels of the images at `indices` in `source.names`, or None if the source has none.

    With `literal`, as in stored runs of released versions, only a manifest at the root counts, split directories are
    classes, and numbers are indices even if that leaves classes without images.
    """
    names = _list_image_names(source)
    if manifests := _find_manifests(source, names, literal):
        labels = read_manifest_labels(source, manifests, names, literal)
    else:
        labels = _read_directory_labels(source, names, literal)
    if labels is None:
        return None
    if indices is not None:
        rows = {name: row for row, name in enumerate(names)}
        labels = labels.select_subset([rows[source.names[index]] for index in indices])
    return labels if literal else labels.drop_empty_classes()


def require_labels(source: Source, indices: Iterable[int] | None = None, *, literal: bool = False) -> Labels:
    if labels := read_labels(source, indices, literal=literal):
        return labels
    names = _list_image_names(source)
    shallowest = min(names, key=lambda name: name.count("/"))
    if _find_manifests(source, names, literal):
        cause = "Its dataset.json has none"
    elif "/" not in shallowest:
        cause = f"{shallowest} is in no subdirectory"
    else:
        cause = f"No level of {shallowest} has 2 to {MAX_LABEL_WIDTH:,} directories other than splits (train, test)"
    raise UserError(
        f"{source.path} has no labels. {cause}. "
        "List them in dataset.json, or sort all images into a directory for each class, or omit `cond`."
    )


def _list_image_names(source: Source) -> list[str]:
    return [name for name in source.names if name not in source.contact_sheets]


def _find_manifests(source: Source, names: list[str], literal: bool) -> list[str]:
    """The outermost manifest above all images, or else those of the splits."""
    if literal:
        return [MANIFEST] if MANIFEST in source.manifests else []
    root = find_common_directory(names)
    for manifest in sorted(source.manifests, key=len):
        if root.startswith(get_directory(manifest)):
            return [manifest]
    paths = [name.split("/")[:-1] for name in names] if source.manifests else [[]]
    for depth in range(min(map(len, paths))):
        if len(directories := {parts[depth] for parts in paths}) > 1:
            expected = {"/".join([*paths[0][:depth], directory, MANIFEST]) for directory in directories}
            return sorted(expected.intersection(source.manifests)) if _are_splits(directories) else []
    return []


def _are_splits(directories: Collection[str]) -> bool:
    """Whether all are names such as `train` and `test`, and not all of one kind, as `toy_train` and `steam_train`."""
    matches = [_SPLIT_NAME.fullmatch(directory) for directory in directories]
    return all(matches) and len({match[1].lower() for match in matches if match}) > 1


def _read_directory_labels(source: Source, names: list[str], literal: bool) -> Labels | None:
    """The classes are the first level of directories that differ and are not splits, if every image is in one."""
    paths = [canonicalize_name(name).split("/")[:-1] for name in names]
    for depth in range(min(map(len, paths))):
        directories = [parts[depth] for parts in paths]
        classes = set(directories)
        if len(classes) > 1 and (literal or not _are_splits(classes)):
            if len(classes) > MAX_LABEL_WIDTH:
                return None
            if not literal:
                _check_name_encoding(source, names, directories)
            return index_class_names(directories, numeric_order=not literal)
    return None


def _check_name_encoding(source: Source, names: list[str], directories: list[str]) -> None:
    for name, directory in zip(names, directories, strict=True):
        if not directory.isascii() and source.has_unknown_encoding(name):
            raise UserError(
                f"The class directories in {source.path} have names that are not UTF-8, and a zip does not record its "
                "code page. Convert it with the `zip_encoding` of dataset-tool: cp932 for Japanese, gbk or big5 for "
                "Chinese, cp949 for Korean, cp866 for Russian, or cp850 for Western European names."
            )
