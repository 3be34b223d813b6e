"""Files from the Hugging Face Hub. Its client is slow to import, so each function imports it."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dnnlib.errors import FormatError, UserError
from dnnlib.files import check_sha256
from dnnlib.urls import redact_url

SCHEME = "hf://"
MAX_TIMEOUT = (2**31 - 1) // 1000  # In seconds. `poll` and `epoll` take milliseconds as a C int.

# The repositories that this project names. Their names are known not to be private paths.
PINNED_COMMITS = {
    "google/ddpm-cifar10-32": "267b167dc01f0e4e61923ea244e8b988f84deb80",
    "timm/efficientnet_lite0.ra_in1k": "29046ba6cc39eacfd5c7e6ffc1ae6188cfaa7609",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "timm/vit_base_patch14_dinov2.lvd142m": "4685c99dabffe5affac90bd99dbffd25801ae58d",
    "timm/vit_large_patch14_dinov2.lvd142m": "4741e1cafbf45415e77074bb0cb42dba76c8684a",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}
_NAME = r"(?!.*(?:--|\.\.))\w[\w-]{0,95}/\w(?:[\w.-]{0,94}\w)?"


class Repository(NamedTuple):
    name: str
    revision: str
    cached_only: bool = False  # The name may be a mistyped path, so no request may contain it.


def parse_repository(source: str) -> Repository | None:
    """Parse `hf://owner/name[@revision]`, or a bare `owner/name` that is not on disk. Otherwise return None."""
    if source.startswith(SCHEME):
        if not (match := re.fullmatch(rf"{SCHEME}({_NAME})(?:@([\w./-]+))?/?", source, re.ASCII)):
            raise UserError(
                f"{redact_url(source)} is not of the form {SCHEME}owner/name or {SCHEME}owner/name@revision."
            )
        return Repository(match[1], match[2] or PINNED_COMMITS.get(match[1], "main"))
    if source in PINNED_COMMITS:
        return Repository(source, PINNED_COMMITS[source])
    if re.fullmatch(_NAME, source, re.ASCII) and not Path(source).parent.exists():
        return Repository(source, "main", cached_only=True)
    return None


def format_scheme_hint(source: str) -> str:
    """Return a sentence for an error about the missing path `source`, or "" if it cannot be a repository's name."""
    is_name = re.fullmatch(_NAME, source, re.ASCII) and Path(source).suffix not in (".pkl", ".pth", ".safetensors")
    return f" For a model on the Hugging Face Hub, write {SCHEME}{source}." if is_name else ""


def clamp_timeouts() -> None:
    """Limit the client's timeouts to `MAX_TIMEOUT`. A larger one raises OverflowError while it connects."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT)


def find_cached_file(repository: Repository, filename: str) -> Path | None:
    """Look in the client's cache, without a request."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository.name, filename, revision=repository.revision)
    return Path(path) if isinstance(path, str) else None


def load_file[Result](repository: Repository, filename: str, load: Callable[[Path], Result]) -> Result | None:
    """Return `load(path)` for the file in the client's cache, or None if `repository` has no `filename`.

    If `load` raises `FormatError`, an earlier copy is downloaded again and a new one is deleted.
    """
    cached_path = find_cached_file(repository, filename)
    path = cached_path if repository.cached_only else _download_file(repository, filename, force=False)
    if path is None:
        return None
    if path == cached_path:
        with suppress(FormatError):
            return load(path)
        if repository.cached_only:
            raise UserError(f"The cached {filename} is damaged. Write {SCHEME}{repository.name} to download it again.")
        if (path := _download_file(repository, filename, force=True)) is None:
            return None
    blob = path.parent / path.readlink() if path.is_symlink() else path
    try:
        # The client names a large file by the SHA-256 that the Hub states.
        if re.fullmatch(r"[0-9a-f]{64}", blob.name):
            check_sha256(path, blob.name)
        return load(path)
    except FormatError as error:
        blob.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        raise UserError(
            f"{filename} of {repository.name} from the Hugging Face Hub was discarded because {error}. "
            "Check the proxy and HF_ENDPOINT, and retry."
        ) from error


def _download_file(repository: Repository, filename: str, *, force: bool) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download

    clamp_timeouts()
    try:
        return Path(hf_hub_download(repository.name, filename, revision=repository.revision, force_download=force))
    except Exception as error:  # The client, its HTTP library and its Xet extension share no base class.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.RevisionNotFoundError):
            description = f"it has no revision {repository.revision}. Check the revision"
        elif isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403):
            description = f"it does not exist, or is private or gated (HTTP {status}). Check the name, or set HF_TOKEN"
        elif status == 404:
            return None
        elif constants.HF_HUB_OFFLINE:
            description = f"{filename} is not in the cache, and HF_HUB_OFFLINE is set. Unset it"
        elif isinstance(cause, OSError) and cause.errno and not isinstance(cause, ConnectionError | TimeoutError):
            description = f"its cache cannot be written ({cause.strerror}). Check HF_HOME and the free space"
        else:  # The message may contain a signed URL.
            reason = f"HTTP {status}" if status else type(cause).__name__
            description = f"the Hub is unavailable or unreachable ({reason}). Check the network and retry later"
        raise UserError(f"Cannot download {repository.name} from the Hugging Face Hub: {description}.") from None
