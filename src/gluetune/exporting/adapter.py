"""The `peft` format: a LoRA adapter, with every weight that the base checkpoint lacks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from gluetune.backbones.pretrained import Pretrained
from gluetune.backbones.transformer import Transformer
from gluetune.core.model import Model
from gluetune.exporting.classifier import with_last_layer
from gluetune.methods.peft.lora import Lora, LowRankUpdate


def write_adapter(model: Model, base: Pretrained, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Save a LoRA run's factors, head and tokenizer, for `AutoPeftModelForSequenceClassification`."""
    hf_model = with_last_layer(model)
    (lora,) = (part for part in model.parts.values() if isinstance(part, Lora))
    factors = _factors_by_path(hf_model, lora)
    options = lora.options
    fused_ranks = {path: len(a) for path, (a, _) in factors.items() if len(a) != options.rank}
    config = LoraConfig(
        task_type="SEQ_CLS",
        r=options.rank,
        lora_alpha=options.alpha,  # type: ignore[arg-type]
        lora_dropout=options.dropout,
        target_modules=list(factors),
        rank_pattern=fused_ranks,
        alpha_pattern={path: options.alpha * rank / options.rank for path, rank in fused_ranks.items()},
        fan_in_fan_out=not isinstance(hf_model.get_submodule(next(iter(factors))), nn.Linear),
        modules_to_save=_head_modules(cast(Transformer, model.backbone)),
    )
    adapted = get_peft_model(hf_model, config, revision=None if Path(base.id).is_dir() else base.revision)
    for path, (a, b) in factors.items():
        hf_model.get_parameter(f"{path}.lora_A.default.weight").data = a
        hf_model.get_parameter(f"{path}.lora_B.default.weight").data = b
    adapted.save_pretrained(str(folder), save_embedding_layers=False)
    tokenizer.save_pretrained(folder)


def _factors_by_path(hf_model: nn.Module, lora: Lora) -> dict[str, tuple[Tensor, Tensor]]:
    """Return LoRA's factors A and B for each adapted layer, by the layer's path in `hf_model`."""
    updates: dict[nn.Module, list[LowRankUpdate]] = defaultdict(list)
    for update in lora.modules():
        if isinstance(update, LowRankUpdate):
            updates[update.projection.module].append(update)
    return {
        path: _fused_factors(updates[module])
        for path, module in hf_model.named_modules()
        if module in updates
    }


@torch.no_grad()
def _fused_factors(updates: Sequence[LowRankUpdate]) -> tuple[Tensor, Tensor]:
    """Return one A and one B that apply all the updates of a layer, such as a fused query-key-value layer.

    peft adapts such a layer whole. So the ranks add up, and each update's B is zero outside its outputs.
    """
    columns = []
    for update in updates:
        projection, rank = update.projection, len(update.a)
        outputs = [replace(projection, chunk=chunk).shape[0] for chunk in range(projection.num_chunks)]
        blocks = [update.b.new_zeros(size, rank) for size in outputs]
        blocks[projection.chunk] = update.b
        columns.append(projection.join(blocks, 0))
    return torch.cat([update.a for update in updates]), torch.cat(columns, dim=1)


def _head_modules(backbone: Transformer) -> list[str]:
    """Return the paths of the modules that the adapter must carry: the head, and any new pooler."""
    head = {id(weight) for weight in backbone.head_weights().values()}
    inside = f"{backbone.hf_model.base_model_prefix}."
    paths = [path for path, weight in backbone.hf_model.named_parameters() if id(weight) in head]
    return sorted(
        {path.rpartition(".")[0] if path.startswith(inside) else path.split(".")[0] for path in paths}
    )
