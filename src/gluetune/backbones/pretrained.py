"""Find a pretrained checkpoint, read its configuration, and load it safely."""

import copy
import errno
import json
import os
import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import load_state_dict

from gluetune.backbones import compacting, model_files, networks, storage
from gluetune.backbones.discovery import inspect_family
from gluetune.backbones.families import Family, family_of
from gluetune.backbones.load_errors import loading
from gluetune.backbones.packed import PackedTransformer
from gluetune.backbones.padded import PaddedTransformer
from gluetune.backbones.text_to_text import TextToTextTransformer
from gluetune.backbones.transformer import Top, Transformer
from gluetune.errors import UsageError
from gluetune.recipes.arguments import Runtime
from gluetune.recipes.options import Quantize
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
# The bound lies between the "large" encoders, with up to 560M weights, and the decoders that are called 1B.
_WIDEST_SMALL, _FEWEST_LARGE = 768, 800_000_000


@dataclass(frozen=True)
class Pretrained:
    """A pretrained checkpoint that is pinned to one revision. Its files are loaded when first needed.

    Attributes:
        id: A hub id, or a folder's absolute path.
        revision: The hub's commit, or a hash of the folder's weights.
        allow_pickle: Whether to load weights from a pickle that is not called pytorch_model.bin.
        only_safetensors: Whether to refuse even a pickle that holds only tensors.
        quantize: The format that the blocks' linear layers are quantised to as they load.
    """

    id: str
    revision: str
    trust_remote_code: bool = False
    allow_pickle: bool = False
    only_safetensors: bool = False
    quantize: Quantize | None = None

    @classmethod
    def named(cls, name: str, runtime: Runtime) -> "Pretrained":
        """Pin the model that the user named, at `--revision` if that was given."""
        if runtime.revision and Path(name).expanduser().is_dir():
            raise UsageError("bad_option", f"--revision is for a hub model, and {name} is a folder. Drop it.")
        try:
            return cls.find(name, runtime.revision, **runtime.permissions)
        except UsageError as error:
            if runtime.revision and error.code in ("changed_model", "unknown_model"):
                model_files.hub_commit(name, None)  # The model itself may be what is missing.
                raise UsageError(
                    "unknown_revision",
                    f"{name} has no branch, tag or commit {runtime.revision!r}.",
                ) from None
            raise

    @classmethod
    def find(cls, name: str, revision: str | None = None, **permissions: Any) -> "Pretrained":
        """Pin the hub model or folder `name` to its current revision, or a hub model to `revision`."""
        folder = Path(name).expanduser()
        if name.lower() in networks.NETWORKS and not folder.is_dir():
            raise UsageError(
                "unknown_model",
                f"{name} has no weights until it is pretrained. Run `gluetune pretrain TEXT --model {name} "
                "--out FOLDER`, and give that folder as the model.",
            )
        if revision or not folder.is_dir():
            return cls(name, model_files.hub_commit(name, revision), **permissions)
        if not (folder / "config.json").is_file():
            if (folder / "run.json").is_file():
                remedy = "Give it to `train --init-from`, or export it with --format transformers."
                raise UsageError("unknown_model", f"{folder} is a run, and not a model folder. {remedy}")
            if (folder / "pretraining.json").is_file():
                remedy = "Repeat its command with --resume."
                raise UsageError("unfinished_run", f"The pretraining in {folder} did not finish. {remedy}")
            raise UsageError("unknown_model", f"{folder} is not a model folder: it has no config.json.")
        return cls(str(folder.resolve()), model_files.hash_weights(folder), **permissions)

    def quantized(self, format: Quantize | None) -> "Pretrained":
        """Return this model, set to load in `format`. What has been read of its files is not read again."""
        if format == self.quantize:
            return self
        changed = copy.copy(self)
        vars(changed)["quantize"] = format
        return changed

    @property
    def is_folder(self) -> bool:
        return Path(self.id).is_absolute()

    def pinned(self) -> PinnedModel:
        """Return what a run records of this model. Of a hub model, only the files fetched so far count."""
        if self.is_folder:
            files = model_files.hash_settings(Path(self.id))
        else:
            files = model_files.hash_hub_files(self.id, self.revision)
        return PinnedModel(id=self.id, revision=self.revision, files=files)

    def identified(self) -> PinnedModel:
        """Return what an evaluation records of this model. For a hub model, its revision is enough."""
        return self.pinned() if self.is_folder else PinnedModel(id=self.id, revision=self.revision)

    @property
    def cache_key(self) -> list[str]:
        """Hashes for a cache key, which change with anything that would change this model's answers."""
        return [self.revision, *(self.pinned().files.values() if self.is_folder else ())]

    @cached_property
    def config(self) -> PreTrainedConfig:
        with loading(self.id):
            file = model_files.pinned_file(self.id, "config.json", self.revision)
            networks.register(str(file and json.loads(file.read_bytes()).get("model_type")))
            return transformers.AutoConfig.from_pretrained(self.id, **self._load_arguments)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        cached = model_files.fetch_tokenizer(self.id, self.revision) and not self.trust_remote_code
        with loading(self.id):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.id, local_files_only=cached, **self._load_arguments
            )
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one without files.
            raise UsageError(
                "bad_model", f"{self.id} has no tokenizer files. Save the tokenizer beside the model."
            )
        return tokenizer

    @cached_property
    def family(self) -> Family:
        family = family_of(self.config.model_type)
        return family if family.listed else inspect_family(self.skeleton)

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The model's modules without their weights, which take neither memory nor a download."""
        config = copy.deepcopy(self.config)
        own = getattr(config, "auto_map", {})  # Remote code may have no class for the bare model.
        name = next((name for name in ("AutoModel", *_CLASSES.values()) if name in own), "AutoModel")
        with loading(self.id), torch.device("meta"), torch.random.fork_rng([]):
            return getattr(transformers, name).from_config(config, trust_remote_code=self.trust_remote_code)

    @cached_property
    def is_large(self) -> bool:
        """Whether the model has so many weights that memory decides how it should be trained."""
        return self.width > _WIDEST_SMALL and self.skeleton.num_parameters() >= _FEWEST_LARGE

    @property
    def has_classifier(self) -> bool:
        """Whether transformers, or the model's own code, has a sequence classification class for it."""
        known = type(self.config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        return known or _CLASSES["classifier"] in getattr(self.config, "auto_map", {})

    @property
    def has_blocks(self) -> bool:
        """Whether the model has blocks of the kind that gradient checkpointing works on."""
        return any(isinstance(module, GradientCheckpointingLayer) for module in self.skeleton.modules())

    @property
    def width(self) -> int:
        """The model's hidden size."""
        return self.config.get_text_config().hidden_size

    @property
    def language_model(self) -> Literal["masked", "causal", "seq2seq"] | None:
        """The kind of language model that the architecture has, or None if it cannot answer prompts."""
        if self.config.is_encoder_decoder:
            return "seq2seq" if self.family.text_to_text else None
        if type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            return "masked"
        return "causal" if type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the checkpoint's classes if it is a classifier, and otherwise empty."""
        if not any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ()):
            return ()
        return tuple(str(name) for _, name in sorted((self.config.id2label or {}).items()))

    @property
    def learned_inference(self) -> bool:
        """Whether the checkpoint is a classifier of natural language inference (NLI)."""
        return "entailment" in map(str.casefold, self.labels)

    @property
    def max_positions(self) -> int | None:
        """The longest sequence that the model has position embeddings for, or None if it has no limit."""
        positions = getattr(self.config, "max_position_embeddings", 0)
        if positions <= 0:
            return None
        if self.family.positions_follow_padding:
            return positions - self.config.pad_token_id - 1
        if self.family.listed and (self.family.stacks or self.family.packed):
            return positions
        return min(positions, self.tokenizer.model_max_length)

    def load(self, top: Top, *, new_head: bool = False) -> Transformer:
        """Load the model as a backbone, packed if its family allows.

        Args:
            top: Which outputs it returns.
            new_head: Whether the checkpoint may lack its language-model head, because the caller will train
                one.
        """
        hf_model, missing = self.load_hf_model(top, new_head=new_head)
        for module in hf_model.modules():
            if isinstance(module, PreTrainedModel):  # T5's stacks have their own copies of the config.
                module.config.use_cache = False
        return backbone_of(hf_model, self.tokenizer, top, missing)

    def load_hf_model(self, top: Top, *, new_head: bool = False) -> tuple[PreTrainedModel, set[str]]:
        """Return the Hugging Face model, and the names of the weights that the checkpoint lacks.

        Those weights are initialised from the global generator. The model computes in fp32, but a matrix that
        is stored in 16 bits or quantised is a `CompactWeight`. The arguments are those of `load`.
        """
        if model_files.has_adapter(self.id, self.revision):
            raise UsageError(
                "bad_model",
                f"{self.id} has a peft adapter beside its weights, which would be applied only where peft is "
                "installed. Merge the two and save the result, or remove adapter_config.json.",
            )
        if self.quantize:
            self._check_quantizable()
        files = self.weight_files()
        with loading(self.id), compacting.in_stored_types(self.header()):
            hf_model, report = getattr(transformers, _CLASSES[top]).from_pretrained(
                self.id,
                dtype=torch.float32,
                use_safetensors=files[0].suffix == ".safetensors",
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self.family.overrides,
                **self._load_arguments,
            )
        missing = set(report["missing_keys"])
        self._check_complete(hf_model, top, missing, [name for name, *_ in report["mismatched_keys"]])
        if missing and top == self.language_model and not new_head:
            raise UsageError(
                "no_lm_head",
                f"{self.id} was saved without its language-model head, so it cannot answer a prompt. "
                "Use a pretrained language model, or add +head to the method.",
            )
        compacting.compact(hf_model, missing, self.quantize)
        return hf_model, missing

    def _check_quantizable(self) -> None:
        storage.bitsandbytes()
        if not compacting.quantizable(self.skeleton):
            raise UsageError(
                "bad_option", f"--quantize finds no plain linear layers in the blocks of {self.id}. Drop it."
            )

    def _check_complete(
        self, hf_model: PreTrainedModel, top: Top, missing: set[str], misshapen: list[str]
    ) -> None:
        """Refuse a checkpoint that lacks any weight but a new head's, which transformers would randomise."""
        base = set(map(id, hf_model.base_model.parameters()))
        in_base = missing & {name for name, weight in hf_model.named_parameters() if id(weight) in base}
        in_head = missing if top == "classifier" and self.labels else ()
        if lacking := [*misshapen, *in_head, *(name for name in in_base if "pooler" not in name)]:
            raise UsageError(
                "bad_model",
                f"{self.id} does not fit its config.json: {min(lacking)} is missing or misshapen. "
                "Save the model again with save_pretrained.",
            )

    @property
    def _load_arguments(self) -> dict[str, Any]:
        pinned = {} if Path(self.id).is_dir() else {"revision": self.revision}
        return {"trust_remote_code": self.trust_remote_code, **pinned}

    def weight_files(self, *, download: bool = True) -> list[Path]:
        """Return the files of the weights. Without `download`, there are none unless all are here already."""
        named = getattr(self.config, "transformers_weights", None)
        files = model_files.fetch_weights(self.id, self.revision, named, download=download)
        if download and not files:
            raise UsageError(
                "no_safe_weights",
                f"{self.id} has no weights: neither model.safetensors nor pytorch_model.bin.",
            )
        for file in (file for file in files if file.suffix != ".safetensors"):
            if self.only_safetensors:
                raise UsageError(
                    "no_safe_weights",
                    f"{self.id} has its weights in {file.name}, and sites load only safetensors. Save the "
                    "model again with save_pretrained.",
                )
            # A run could not tell if such a file changed, because only the usual names are hashed.
            if not (file.match("pytorch_model*.bin") or self.allow_pickle):
                raise UsageError(
                    "no_safe_weights",
                    f"{self.id} keeps its weights in a pickle with an unusual name, {file.name}. Pass "
                    "--allow-pickle to trust it.",
                )
            # Otherwise transformers asks a service to convert the weights, and to open a pull request.
            os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
        return files

    def header(self) -> compacting.Header:
        """Return the shapes and types of the checkpoint's tensors, without loading or downloading them.

        Until the files are here, the configuration says what they will hold.
        """
        files = self.weight_files(download=False)
        if not files:
            stored = self.config.dtype if isinstance(self.config.dtype, torch.dtype) else torch.float32
            return {name: weight.to(stored) for name, weight in self.skeleton.named_parameters()}
        with loading(self.id):
            try:
                headers = [load_state_dict(file, "meta", weights_only=True) for file in files]
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                # torch seeks to before the start of an archive that was cut short.
                raise pickle.UnpicklingError from error
        return {
            name: item for each in headers for name, item in each.items() if isinstance(item, torch.Tensor)
        }


def backbone_of(
    hf_model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, top: Top, missing: set[str]
) -> Transformer:
    """Wrap a Hugging Face model in the backbone class that suits its family and `top`."""
    if top == "seq2seq":
        return TextToTextTransformer(hf_model, tokenizer, top, missing)
    kind = PackedTransformer if family_of(hf_model.config.model_type).packed else PaddedTransformer
    return kind(hf_model, tokenizer, top, missing)
