"""A pretrained checkpoint: finding it, what its configuration says, and loading it safely."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from gluetune.backbones.families import Family, family_of
from gluetune.backbones.model_files import (
    TOKENIZER_FILES,
    fetch_safe_weights,
    fetch_tokenizer,
    has_adapter,
    hash_hub_files,
    hash_settings,
    hash_weight_file,
    hash_weights,
    hub_commit,
)
from gluetune.backbones.packed import PackedTransformer
from gluetune.backbones.padded import PaddedTransformer
from gluetune.backbones.text_to_text import TextToTextTransformer
from gluetune.backbones.transformer import Top, Transformer
from gluetune.errors import UsageError
from gluetune.recipes.arguments import Runtime
from gluetune.runs.record import PinnedModel

_CLASSES = {
    "classifier": "AutoModelForSequenceClassification",
    "mean": "AutoModel",
    "states": "AutoModel",
    "depths": "AutoModel",
    "masked": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
}
_LONGEST_REASON = 300


@dataclass(frozen=True)
class Pretrained:
    #: A hub id, or a folder's absolute path.
    id: str
    #: The hub's commit, or a hash of the folder's weights.
    revision: str
    trust_remote_code: bool = False
    allow_pickle: bool = False

    @classmethod
    def find(cls, name: str, revision: str | None = None, **permissions: bool) -> "Pretrained":
        """Pin `name` to what it is now or, given the `revision` of a hub model, to that."""
        folder = Path(name).expanduser()
        if revision or not folder.is_dir():
            return cls(name, hub_commit(name, revision), **permissions)
        if (folder / "run.json").is_file() and not (folder / "config.json").is_file():
            raise UsageError("unknown_model", f"{folder} is a run. To start from it, use --init-from.")
        if not (folder / "config.json").is_file():
            raise UsageError("unknown_model", f"{folder} is not a model folder: it has no config.json.")
        return cls(str(folder.resolve()), hash_weights(folder), **permissions)

    @classmethod
    def of_run(cls, pinned: PinnedModel, runtime: Runtime) -> "Pretrained":
        """Return the base model of a run, from `--base-model` or else from where the run found it."""
        if runtime.base_model:
            folders = [cls._folder(name, runtime) for name in runtime.base_model]
            if found := next((folder for folder in folders if not folder.difference(pinned)), None):
                return found
            raise UsageError(
                "changed_model",
                f"--base-model {runtime.base_model[0]} is not {pinned.id}, which the run was trained from: "
                f"it has {folders[0].difference(pinned)}. Give a folder with the same files.",
            )
        if not Path(pinned.id).is_absolute():
            return cls.find(pinned.id, pinned.revision, **runtime.permissions)
        if not Path(pinned.id, "config.json").is_file():
            raise UsageError(
                "unknown_model",
                f"The run was trained from the model in {pinned.id}, which is not there now. If it has "
                "moved, name its folder with --base-model.",
            )
        found = cls.find(pinned.id, **runtime.permissions)
        if difference := found.difference(pinned):
            raise UsageError(
                "changed_model",
                f"{pinned.id} has changed since the run was trained from it: it has {difference}. Restore "
                "it, or name an unchanged copy with --base-model.",
            )
        return found

    @classmethod
    def _folder(cls, name: str, runtime: Runtime) -> "Pretrained":
        if not Path(name).expanduser().is_dir():
            raise UsageError("unknown_model", f"--base-model {name} is not a folder.")
        return cls.find(name, **runtime.permissions)

    @property
    def is_folder(self) -> bool:
        return Path(self.id).is_absolute()

    def pinned(self) -> PinnedModel:
        """Return what a run records of this model. Of a hub model, only the files fetched so far count."""
        files = hash_settings(Path(self.id)) if self.is_folder else hash_hub_files(self.id, self.revision)
        return PinnedModel(id=self.id, revision=self.revision, files=files)

    @property
    def cache_key(self) -> list[str]:
        """Changes with anything that would change this model's answers."""
        return [self.revision, *(self.pinned().files.values() if self.is_folder else ())]

    def difference(self, pinned: PinnedModel) -> str | None:
        """Return how this folder differs from the model that a run pinned, or None if it is that model."""
        folder, wanted = Path(self.id), pinned.files
        found = hash_settings(folder)
        if pinned.revision == self.revision:
            names = sorted(found.keys() | wanted.keys()) if wanted else []  # Format 1 pinned only weights.
        elif Path(pinned.id).is_absolute():
            return "other weights"
        else:
            wanted = wanted or self._hub_files(pinned)
            # The hub may have other files that were never fetched, but these are fetched if it has them.
            names = sorted(wanted.keys() | (found.keys() & set(TOKENIZER_FILES)))
            found |= {
                name: hash_weight_file(folder / name)
                for name in wanted.keys() - found
                if (folder / name).is_file()
            }
        for name in names:
            if found.get(name) != wanted.get(name):
                return f"{'no' if name not in found else 'another' if name in wanted else 'a new'} {name}"
        return None

    @staticmethod
    def _hub_files(pinned: PinnedModel) -> dict[str, str]:
        """A run of format 1 pinned only a commit, so its files must come from the hub or from the cache."""
        commit = hub_commit(pinned.id, pinned.revision)
        fetch_tokenizer(pinned.id, commit)
        fetch_safe_weights(pinned.id, commit, None)
        return hash_hub_files(pinned.id, commit)

    @cached_property
    def config(self) -> PreTrainedConfig:
        with self._loading():
            return transformers.AutoConfig.from_pretrained(self.id, **self._source)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        whole = fetch_tokenizer(self.id, self.revision) and not self.trust_remote_code
        with self._loading():
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.id, local_files_only=whole, **self._source
            )
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers makes of absent files.
            raise UsageError(
                "bad_model", f"{self.id} has no tokenizer files. Save the tokenizer beside the model."
            )
        return tokenizer

    @property
    def family(self) -> Family:
        return family_of(self.config.model_type)

    @property
    def width(self) -> int:
        return self.config.get_text_config().hidden_size

    @property
    def language_model(self) -> Literal["masked", "causal", "seq2seq"] | None:
        """The kind of prompt that the model can answer."""
        if self.config.is_encoder_decoder:
            return "seq2seq" if self.family.text_to_text else None
        if type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            return "masked"
        return "causal" if type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the checkpoint's own outputs, if it is a classifier."""
        if not any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ()):
            return ()
        return tuple(str(name) for _, name in sorted((self.config.id2label or {}).items()))

    @property
    def longest_line(self) -> int | None:
        """How many tokens the model has positions for. None if its positions are relative."""
        positions = getattr(self.config, "max_position_embeddings", 0)
        if positions <= 0:
            return None
        if self.family.positions_follow_padding:
            return positions - self.config.pad_token_id - 1
        if self.family.stacks or self.family.packed:
            return positions
        return min(positions, self.tokenizer.model_max_length)

    def load(self, top: Top, *, new_head: bool = False) -> Transformer:
        """With `new_head`, even a language model's head may be new, because the caller will train it."""
        hf_model, missing = self.load_stock(top, new_head=new_head)
        for module in hf_model.modules():
            if isinstance(module, PreTrainedModel):  # T5's stacks have their own copies of the config.
                module.config.use_cache = False
        return backbone_of(hf_model, self.tokenizer, top, missing)

    def load_stock(self, top: Top, *, new_head: bool = False) -> tuple[PreTrainedModel, set[str]]:
        """The model in fp32, and the names of its new weights, which come from the global generator."""
        if has_adapter(self.id, self.revision):
            raise UsageError(
                "bad_model",
                f"{self.id} has a peft adapter beside its weights, which would be applied only where peft is "
                "installed. Merge the two and save the result, or remove adapter_config.json.",
            )
        safe = self._has_safe_weights()
        with self._loading():
            hf_model, report = getattr(transformers, _CLASSES[top]).from_pretrained(
                self.id,
                dtype=torch.float32,
                use_safetensors=safe,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self.family.overrides,
                **self._source,
            )
        missing = set(report["missing_keys"])
        self._check_complete(hf_model, top, missing, [name for name, *_ in report["mismatched_keys"]])
        if missing and top == self.language_model and not new_head:
            raise UsageError(
                "no_lm_head",
                f"{self.id} was saved without its language-model head, so it cannot answer a prompt. "
                "Use a pretrained language model, or add +head to the method.",
            )
        return hf_model, missing

    def _check_complete(
        self, hf_model: PreTrainedModel, top: Top, missing: set[str], misshapen: list[str]
    ) -> None:
        """Only a new head may start at random. transformers would fill any other gap with noise too."""
        base = set(map(id, hf_model.base_model.parameters()))
        in_base = [
            name for name, weight in hf_model.named_parameters() if name in missing and id(weight) in base
        ]
        claimed = missing if top == "classifier" and self.labels else ()
        if lacking := [*misshapen, *claimed, *(name for name in in_base if "pooler" not in name)]:
            raise UsageError(
                "bad_model",
                f"{self.id} does not fit its config.json: {min(lacking)} is missing or misshapen. "
                "Save the model again with save_pretrained.",
            )

    @property
    def _source(self) -> dict[str, Any]:
        pinned = {} if Path(self.id).is_dir() else {"revision": self.revision}
        return {"trust_remote_code": self.trust_remote_code, **pinned}

    def _has_safe_weights(self) -> bool:
        named = getattr(self.config, "transformers_weights", None)
        # Out of the hub's reach, a pickle that is allowed may still be in the cache.
        with suppress(UsageError) if self.allow_pickle else nullcontext():
            if fetch_safe_weights(self.id, self.revision, named):
                return True
        if not self.allow_pickle:
            raise UsageError(
                "no_safe_weights",
                f"{self.id} has no safetensors weights in the usual place. If it has a pickle, such as "
                "pytorch_model.bin, which can run code as it loads, pass --allow-pickle to trust it.",
            )
        # Otherwise transformers asks a service to convert the weights, and to open a pull request with them.
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
        return False

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Silence the report on new heads, which are expected, and explain failures."""
        logging = transformers.logging
        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except Exception as error:  # Damaged files raise all sorts, and tokenizers a bare `Exception`.
            if "trust_remote_code" in str(error):
                raise UsageError(
                    "remote_code", f"{self.id} brings code of its own. Pass --trust-remote-code to run it."
                ) from None
            reason = " ".join(str(error).split())[:_LONGEST_REASON] or type(error).__name__
            raise UsageError("bad_model", f"{self.id} cannot be loaded: {reason}") from error
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()


def backbone_of(
    hf_model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, top: Top, missing: set[str]
) -> Transformer:
    if top == "seq2seq":
        return TextToTextTransformer(hf_model, tokenizer, top, missing)
    kind = PackedTransformer if family_of(hf_model.config.model_type).packed else PaddedTransformer
    return kind(hf_model, tokenizer, top, missing)
