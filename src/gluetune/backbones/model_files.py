"""Fetch and hash the files of a pretrained model, in a folder or on the Hugging Face hub.

huggingface_hub downloads, retries and caches them. As in `data.hub`, its errors are caught as `Exception`.
"""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)

from gluetune.data.hub import cause_of, http_status
from gluetune.errors import UsageError, unknown
from gluetune.files import digest, joint_digest

_SUGGESTED_MODELS = (
    "FacebookAI/roberta-base",
    "FacebookAI/roberta-large",
    "FacebookAI/xlm-roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen3-0.6B",
    "answerdotai/ModernBERT-base",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilroberta-base",
    "google-bert/bert-base-uncased",
    "google-t5/t5-base",
    "google-t5/t5-small",
    "microsoft/deberta-v3-base",
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
)
_WEIGHTS, _SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLE, _PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_TOKENIZER, _TOKENIZER_SETTINGS = "tokenizer.json", "tokenizer_config.json"
TOKENIZER_FILES = (_TOKENIZER, _TOKENIZER_SETTINGS, "added_tokens.json")
_TOKENIZER_EXTRAS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_SETTINGS = (
    "config.json",
    "tokenizer*.json",
    "vocab*.json",
    "vocab*.txt",
    "merges.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "bpe.codes",
    *_TOKENIZER_EXTRAS,
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
)
_SAVE_METADATA = ("transformers_version", "_name_or_path", "name_or_path", "is_local", "local_files_only")
_HASH_LENGTH, _LARGEST_PARSED_BYTES = 16, 2**20


def hub_commit(name: str, revision: str | None) -> str:
    """Return the commit hash of a hub model at `revision`, or at its main branch."""
    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except RemoteEntryNotFoundError:
        raise UsageError("unknown_model", f"{name} is not a whole model: it has no config.json.") from None
    except Exception as error:
        raise _download_error(name, "config.json", revision, error) from None


def hash_weights(folder: Path) -> str:
    """Return one hash of all the weight files in a model folder."""
    return joint_digest(sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]))[:40]


def fetch_tokenizer(model: str, revision: str) -> bool:
    """Download the tokenizer's files, and return whether they were all cached already.

    Left to itself, transformers takes a file that it cannot reach for a missing one, and uses defaults.
    """
    if Path(model).is_dir() or is_offline_mode():
        return True
    settings_known = try_to_load_from_cache(model, _TOKENIZER_SETTINGS, revision=revision) is not None
    if settings_known and _is_cached(model, _TOKENIZER, revision):
        return True
    # The two files that are checked above come last, so that their presence proves a complete download.
    for file in (*_TOKENIZER_EXTRAS, _TOKENIZER_SETTINGS, _TOKENIZER):
        pinned_file(model, file, revision)
    return False


def has_adapter(model: str, revision: str) -> bool:
    """Return whether the model comes with a peft adapter."""
    with suppress(UsageError):  # If the hub is out of reach, transformers will not find an adapter either.
        return pinned_file(model, "adapter_config.json", revision) is not None
    return False


def fetch_weights(
    model: str, revision: str, named: str | None = None, *, download: bool = True
) -> list[Path]:
    """Return the files that transformers will load the weights from, or none if the model has no weights.

    Downloading them here shows a progress bar.

    Args:
        model: A hub id or a folder.
        revision: The hub's commit.
        named: The file that the model's configuration names in place of the usual ones.
        download: Whether to fetch missing files. Otherwise there are none unless all are cached.
    """
    names = [named] if named else [_WEIGHTS, _SHARD_INDEX, _PICKLE, _PICKLE_INDEX]
    # A mirror does not say which files a commit lacks, so offline only a cached file shows which one it has.
    cached = [name for name in names if Path(model).is_dir() or _is_cached(model, name, revision)]
    for name in cached or names * download:
        if (file := pinned_file(model, name, revision)) is None:
            continue
        shards = _shards(model, file) if name.endswith(".index.json") else [name]
        here = Path(model).is_dir() or all(_is_cached(model, shard, revision) for shard in shards)
        if not (download or here):
            return []
        files = {shard: pinned_file(model, shard, revision) for shard in shards}
        if lacking := [shard for shard in shards if files[shard] is None]:
            raise UsageError("bad_model", f"{model} cannot be loaded: it lacks the shard {lacking[0]}.")
        return list(filter(None, files.values()))
    return []


def _shards(model: str, index: Path) -> list[str]:
    try:
        return sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UsageError("bad_model", f"{model} cannot be loaded: its {index.name} is damaged.") from None


def _is_cached(name: str, file: str, commit: str) -> bool:
    return not Path(name).is_dir() and isinstance(try_to_load_from_cache(name, file, revision=commit), str)


def pinned_file(name: str, file: str, commit: str) -> Path | None:
    """Return the local path of one of a model's files, downloading it if need be, or None if it lacks it.

    The cache is asked first, because `hf_hub_download` goes online even for a file known to be missing.
    """
    if (folder := Path(name)).is_dir():
        return folder / file if (folder / file).is_file() else None
    if (cached := try_to_load_from_cache(name, file, revision=commit)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(name, file, revision=commit))
    except Exception as error:
        if http_status(_root_cause(error)) == 404:
            return None
        raise _download_error(name, file, commit, error) from None


def _root_cause(error: Exception) -> BaseException:
    """Return the real failure behind an error that says only that a file is not cached."""
    return error.__cause__ or error if isinstance(error, LocalEntryNotFoundError) else error


def _download_error(name: str, file: str, revision: str | None, error: Exception) -> UsageError:
    """Return the error that tells the user why a model's file could not be downloaded, and what to do."""
    if isinstance(error, HFValidationError):
        return UsageError("unknown_model", f"There is no model folder or run at {name}.")
    if isinstance(error, GatedRepoError):
        return UsageError(
            "gated_model", f"{name} is gated. Accept its terms on its page, and log in with `hf auth login`."
        )
    if isinstance(error, RevisionNotFoundError):
        return UsageError(
            "changed_model",
            f"The hub no longer has the revision {revision} of {name}, which the run was trained on. "
            "Restore it to the hub's cache, or train again.",
        )
    cause = _root_cause(error)
    if http_status(cause) in (401, 403, 404):
        refusal = unknown("model", name, _SUGGESTED_MODELS)
        return UsageError(refusal.code, f"{refusal} A private or gated model needs `hf auth login`.")
    return UsageError(
        "hub_unreachable",
        f"The {file} of {name} is not cached, and cannot be had from the Hugging Face hub "
        f"({cause_of(cause)}). Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or give a model folder.",
    )


def hash_settings(folder: Path) -> dict[str, str]:
    """Return a hash of each configuration, tokenizer and code file in a model folder, by file name."""
    files = {file for pattern in _SETTINGS for file in folder.glob(pattern) if file.is_file()}
    return {file.name: _hash_content(file) for file in sorted(files)}


def hash_hub_files(name: str, commit: str) -> dict[str, str]:
    """Return `hash_settings` for the cached files of a hub model, and the hashes of its weights too."""
    config = pinned_file(name, "config.json", commit)
    assert config, "A commit is found through its config.json."
    weights = sorted(config.parent.glob("*.safetensors")) or sorted(config.parent.glob("pytorch_model*.bin"))
    return hash_settings(config.parent) | {file.name: hash_weight_file(file) for file in weights}


def hash_weight_file(file: Path) -> str:
    """Return the start of a weight file's SHA-256."""
    blob = file.resolve().name  # The hub's cache names a large file by its SHA-256.
    return (blob if re.fullmatch(r"[0-9a-f]{64}", blob) else digest(file))[:_HASH_LENGTH]


def _hash_content(file: Path) -> str:
    """Hash a settings file, ignoring its line ends and the metadata that transformers adds on saving."""
    content = file.read_bytes().replace(b"\r\n", b"\n")
    if file.suffix == ".json" and len(content) < _LARGEST_PARSED_BYTES:
        with suppress(ValueError, AttributeError):
            settings = {key: value for key, value in json.loads(content).items() if key not in _SAVE_METADATA}
            content = json.dumps(settings, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:_HASH_LENGTH]
