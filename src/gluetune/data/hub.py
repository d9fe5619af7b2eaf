"""The Parquet files of a data set on the Hugging Face hub.

huggingface_hub downloads and caches them, and honours HF_ENDPOINT, HF_HOME and HF_HUB_OFFLINE. Its
network errors belong to whichever HTTP library that version uses, so they are caught as `Exception`.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gluetune.data.tables.frames import read_parquet
from gluetune.errors import UsageError, unknown
from gluetune.files import replacing

# `config/train-00000-of-00002.parquet`, `config/train/0000.parquet` or `train.parquet`.
_SPLIT_FILE = re.compile(r"(?:(?P<config>.+?)/)??(?P<split>\w+)(?:-[^/]*|/\d+)?\.parquet")
_DEFAULT_CONFIG = "default"
_TIMEOUT_SECONDS = 15
_LOCAL_COPY = "or use files on disk (for a benchmark, with --data-dir or GLUETUNE_DATA)"


class _Listing(NamedTuple):
    """The files of a hub repository at one commit."""

    commit: str
    files: list[str]
    #: Why the hub itself did not answer, if this listing is an earlier one.
    failure: UsageError | None = None


def parquet_files(repo: str, config: str | None = None) -> dict[str, Callable[[], list[Path]]]:
    """List a hub data set's splits, without downloading them.

    Args:
        repo: The data set, as `owner/name`.
        config: Its subset. This may be None if there is only one, or one called `default`.

    Returns:
        By split name, a function that downloads the split's files and returns their paths.
    """
    listing = _listing(repo)
    configs = _by_config_and_split(listing.files)
    if not configs:
        raise UsageError(
            "no_parquet",
            f"The data set {repo} has no Parquet files named after splits. "
            "Download its files and give their path instead.",
        )
    if config is None:
        if len(configs) > 1 and _DEFAULT_CONFIG not in configs:
            raise UsageError(
                "ambiguous_config",
                f"The data set {repo} has several configs: {', '.join(configs)}. "
                f"Name one, as in hf://{repo}/{next(iter(configs))}.",
            )
        config = _DEFAULT_CONFIG if _DEFAULT_CONFIG in configs else next(iter(configs))
    if config not in configs:
        error = unknown("config", config, configs)
        raise UsageError(error.code, f"In the data set {repo}: {error.message}")
    return {split: partial(_fetch, repo, listing, names) for split, names in configs[config].items()}


def read_rows(paths: Iterable[Path]) -> Iterator[dict[str, Any]]:
    """Yield the files' rows. Where a file names its classes, labels are names, and hidden ones None."""
    for path in paths:
        try:
            for chunk in read_parquet(path):
                yield from (dict(zip(chunk.columns, row, strict=True)) for row in chunk.rows)
        except UsageError as error:
            raise _discard(path, error.__cause__ or error) from None


def _by_config_and_split(files: list[str]) -> dict[str, dict[str, list[str]]]:
    """Group a repository's Parquet files by the config and then the split that their paths name."""
    configs: dict[str, dict[str, list[str]]] = {}
    for name in sorted(files):
        if match := _SPLIT_FILE.fullmatch(name):
            config = _DEFAULT_CONFIG if match["config"] in (None, "data") else match["config"]
            configs.setdefault(config, {}).setdefault(match["split"], []).append(name)
    return configs


def _listing(repo: str) -> _Listing:
    """List a repository's files or, if the hub cannot be reached, return the listing saved last time.

    The download cache cannot stand in for this: it does not know of shards that it never fetched.
    """
    from huggingface_hub import HfApi, constants

    saved = Path(constants.HF_ASSETS_CACHE, "gluetune", repo.replace("/", "--") + ".json")
    try:
        info = HfApi().dataset_info(repo, timeout=_TIMEOUT_SECONDS)
    except Exception as error:
        failure = _listing_failure(repo, error)
        try:
            commit, files = json.loads(saved.read_bytes())
        except (OSError, ValueError):
            raise failure from None
        return _Listing(commit, files, failure)
    listing = _Listing(info.sha or "main", [sibling.rfilename for sibling in info.siblings or ()])
    with suppress(OSError), replacing(saved) as draft:  # A read-only cache can still serve.
        draft.write_text(json.dumps([listing.commit, listing.files]))
    return listing


def _listing_failure(repo: str, error: Exception) -> UsageError:
    """Build the error for a failed listing: the data set is unknown, or the hub is unreachable."""
    from huggingface_hub import constants
    from huggingface_hub.errors import HFValidationError

    if isinstance(error, HFValidationError) or http_status(error) in (401, 403, 404):
        return UsageError(
            "unknown_dataset",
            f"The hub at {constants.ENDPOINT} has no data set {repo!r} that you may read. "
            f"Check the name, log in with `hf auth login` if it is private, {_LOCAL_COPY}.",
        )
    return UsageError(
        "hub_unreachable",
        f"The rows of {repo} are not in the cache, and the hub at {constants.ENDPOINT} cannot be reached "
        f"({cause_of(error)}). Check the connection, HF_ENDPOINT and HF_HUB_OFFLINE, {_LOCAL_COPY}.",
    )


def _fetch(repo: str, listing: _Listing, names: list[str]) -> list[Path]:
    """Download the files `names`, or take them from the cache, and check that each is whole."""
    import pyarrow
    import pyarrow.parquet
    from huggingface_hub import constants, hf_hub_download

    # Asking a hub that has just failed would only wait out huggingface_hub's retries.
    offline = listing.failure is not None
    download = partial(
        hf_hub_download, repo_type="dataset", revision=listing.commit, local_files_only=offline
    )
    paths = []
    for name in names:
        try:
            path = Path(download(repo, name))
        except Exception as error:
            raise listing.failure or UsageError(
                "download_failed",
                f"Could not download {name} of {repo} from {constants.ENDPOINT} ({cause_of(error)}). "
                f"Try again, {_LOCAL_COPY}.",
            ) from None
        try:
            pyarrow.parquet.read_metadata(path)  # A truncated file lacks this footer.
        except (pyarrow.ArrowException, OSError) as error:
            raise _discard(path, error) from None
        paths.append(path)
    return paths


def _discard(path: Path, error: BaseException) -> UsageError:
    """Remove a damaged download from the cache, both its link and its blob, and return the error to raise."""
    with suppress(OSError):
        path.resolve().unlink()
        path.unlink(missing_ok=True)
    return UsageError(
        "damaged_download",
        f"The download {path} is damaged ({cause_of(error)}), so it was removed from the cache. "
        f"Try again, {_LOCAL_COPY}.",
    )


def http_status(error: BaseException) -> int | None:
    """Return the HTTP status code of a failed request, or None if there was no response."""
    return getattr(getattr(error, "response", None), "status_code", None)


def cause_of(error: BaseException) -> str:
    """Summarise a network or file error in a few words, for use inside a message."""
    if status := http_status(error):
        return f"HTTP status {status}"
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
