"""Estimating the peak memory of a run before its first step, and refusing a run that cannot fit."""

import heapq
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from gluetune.backbones.compact import CompactWeight, bytes_of
from gluetune.backbones.compacting import bytes_when_loaded, quantizable
from gluetune.backbones.pretrained import Pretrained
from gluetune.backbones.storage import BYTES_PER_VALUE
from gluetune.backbones.transformer import Transformer
from gluetune.core.devices import tokens_per_pass
from gluetune.core.memory import release_freed_memory
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.methods import registry
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.resolve import traits
from gluetune.tasks.task import Example
from gluetune.training.loop import encoded

_SAMPLE = 256
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
#: Copies of the trained values: a gradient and AdamW's two moments.
_BACKPROPAGATION_COPIES = 3
#: Per head and pair of tokens, the values that backpropagation keeps: scores, weights and dropout.
_ATTENTION_VALUES = 3
#: Kernels, thread pools and the allocator's slack.
_WORKSPACE = 200 * 2**20


class DeviceMemory(NamedTuple):
    """The bytes that are used and free on a device before the model is loaded."""

    device: torch.device
    used: int
    free: int
    #: What would be free if other programs gave way. A host may swap them out or compress them.
    most: int

    @classmethod
    def on(cls, device: torch.device) -> "DeviceMemory":
        if device.type == "cuda":
            idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + idle
            return cls(device, torch.cuda.memory_allocated(device), free, free)
        used, host = psutil.Process().memory_info().rss, psutil.virtual_memory()
        limit = host.total + psutil.swap_memory().total
        with suppress(OSError, ValueError):  # A container may have a limit of its own.
            limit = min(limit, int(_CGROUP_LIMIT.read_text()))
        return cls(device, used, min(host.available, limit - used), limit - used)


class MemoryEstimate(NamedTuple):
    """The bytes that training is expected to need."""

    #: The weights and the step's copies of them. No smaller batch would save any of it.
    fixed: int
    activations: int

    @property
    def total(self) -> int:
        return self.fixed + self.activations + _WORKSPACE


class Sizes(NamedTuple):
    """The sizes, in bytes, of a model's weights and of the activations of its largest forward pass."""

    #: All weights as they are kept, and in fp32 the trainable ones and all.
    weights: int
    trained: int
    in_fp32: int
    #: What bf16 would save of the weights if all of them were frozen, and what it saves in this run.
    narrowable: int
    narrowed: int
    #: What `--quantize nf4` would save of the weights as they are kept.
    quantizable: int
    #: The activations of one block, and the hidden states that pass between two blocks.
    block: int
    between: int
    blocks: int

    def backward(self, *, recompute: bool) -> MemoryEstimate:
        """Estimate backpropagation, with gradient checkpointing if `recompute`."""
        kept = 2 * self.block + self.blocks * self.between if recompute else self.blocks * self.block
        return MemoryEstimate(self.weights - self.narrowed + _BACKPROPAGATION_COPIES * self.trained, kept)

    def forward(self, copies: int = 0) -> MemoryEstimate:
        """Estimate a zeroth-order step that keeps `copies` of the trainable weights."""
        return MemoryEstimate(self.weights + copies * self.trained, self.block // 2)


def release_memory_in_blocks(backbone: Transformer) -> None:
    """Return freed memory to the system whenever a block runs, including when it is recomputed.

    glibc cannot reuse much of what a wide block frees, so the heap would grow with every block.
    """
    for block in backbone.all_blocks():
        next(block.children()).register_forward_pre_hook(lambda *_: release_freed_memory())


def trains_backbone(recipe: Recipe) -> bool:
    """Return whether every weight of the recipe's backbone trains."""
    return "trains_backbone" in traits(map(registry.find, recipe.names("part")))


def check_loads(
    pretrained: Pretrained, recipe: Recipe, device: torch.device, *, trains: bool = False
) -> None:
    """Refuse a checkpoint whose weights could never fit, from its header and before any of them is read.

    If it `trains`, the gradients and optimiser state of a large model's full fine-tuning count too.
    """
    header, available = pretrained.header(), DeviceMemory.on(device)
    values = sum(tensor.numel() for tensor in header.values())
    widened = recipe.precision == "int8" or (recipe.compile and recipe.precision == "fp32")
    if widened or (trains_backbone(recipe) and not recipe.trains_in_16_bits):
        need = 4 * values
        backpropagates = trains and "gradients" in registry.find(recipe.only("step")).has
        if backpropagates and trains_backbone(recipe) and pretrained.is_large:
            need += _BACKPROPAGATION_COPIES * need
    else:
        need = bytes_when_loaded(header, recipe.quantize)
        if recipe.precision == "bf16" and device.type != "cpu":  # Frozen layers are narrowed on the host.
            need = min(need, 2 * values)
    if need <= available.most:
        return
    frozen = "--method lora " if trains_backbone(recipe) else ""
    sizes = {f"{frozen}--quantize {name}": bytes_when_loaded(header, name) for name in BYTES_PER_VALUE}
    if frozen:
        sizes = {frozen.strip(): bytes_when_loaded(header, None)} | sizes
    fitting = [f"{flags} ({_in_gb(size)})" for flags, size in sizes.items() if size <= available.free]
    remedy = f"These would fit: {'; '.join(fitting)}." if fitting else "Choose a smaller model."
    raise UsageError(
        "too_large",
        f"{recipe.method} on {recipe.model} needs at least {_in_gb(need)} of memory, and "
        f"{_in_gb(available.free)} is free on {device}. {remedy}",
    )


def check_fits(model: Model, recipe: Recipe, examples: Sequence[Example], available: DeviceMemory) -> None:
    """Log the expected peak memory. Refuse a run that cannot fit, and warn of one that may not."""
    if not isinstance(model.backbone, Transformer):
        return
    sizes = measure(model, model.backbone, recipe, examples, available.device)
    need = estimate(sizes, recipe, available.device)
    if need.total <= available.free:
        log.info(f"Expected peak memory: about {_in_gb(available.used + need.total)}.")
        return
    message = (
        f"{recipe.method} on {recipe.model} needs about {_in_gb(need.total)} of memory, and "
        f"{_in_gb(available.free)} is free on {available.device}. "
        f"{_remedies(sizes, recipe, need, available.free)}"
    )
    if need.fixed > available.most:
        raise UsageError("too_large", message)
    log.warning(message)


def estimate(sizes: Sizes, recipe: Recipe, device: torch.device) -> MemoryEstimate:
    """Return the memory that the recipe's optimiser step needs for a model of these sizes."""
    step = registry.find(recipe.only("step"))
    options = recipe.options_of(step.name)
    if "gradients" in step.has:
        need = sizes.backward(recompute=recipe.recompute)
    else:
        kept_noise = options.get("directions", 1) if options.get("keep_noise") else 0
        need = sizes.forward(step.copies + kept_noise)
    selects = recipe.select_on != "none" and device.type == "cpu"  # The best weights so far stay on the host.
    return need._replace(fixed=need.fixed + selects * sizes.trained)


def measure(
    model: Model, backbone: Transformer, recipe: Recipe, examples: Sequence[Example], device: torch.device
) -> Sizes:
    """Measure the model and its longest batch.

    With no `examples`, every row counts as the longest allowed.
    """
    config = backbone.hf_model.config.get_text_config()
    rows = min(recipe.batch_size, recipe.micro_batch_size or recipe.batch_size)
    sample = encoded(model, examples[:: max(1, len(examples) // _SAMPLE)])
    lengths = heapq.nlargest(rows, [row.tokens + model.num_virtual_tokens for row in sample])
    lengths = lengths or [recipe.max_length or 0] * rows
    tokens = min(sum(lengths), max(tokens_per_pass(device), lengths[0]))
    head = backbone.hf_model.get_output_embeddings()
    layers = [
        layer for layer in backbone.modules() if isinstance(layer, nn.Linear | Conv1D) and layer is not head
    ]
    blocks = getattr(config, "num_hidden_layers", 1)
    # Backpropagation keeps about each linear layer's inputs and outputs.
    per_token = sum(sum(layer.weight.shape) for layer in layers) // blocks
    per_token += _ATTENTION_VALUES * getattr(config, "num_attention_heads", 1) * lengths[0]
    value = 3 if model.bf16 else 4  # Norms and residuals stay in fp32.
    # Layers are narrowed on the host, which has by then held them in fp32.
    wide = [layer.weight for layer in layers if not isinstance(layer.weight, CompactWeight)]
    narrowable = wide if model.bf16 and device.type != "cpu" else []
    # int8 keeps a byte for each weight in the forward pass, and another for the backward pass.
    integers = 2 * sum(layer.weight.numel() for layer in layers) if recipe.precision == "int8" else 0
    return Sizes(
        weights=sum(map(bytes_of, model.tensors().values())) + integers,
        trained=sum(4 * tensor.numel() for tensor in model.trained().values()),
        in_fp32=sum(4 * tensor.numel() for tensor in model.tensors().values()),
        narrowable=sum(tensor.nbytes for tensor in narrowable) // 2,
        narrowed=sum(tensor.nbytes for tensor in narrowable if not tensor.requires_grad) // 2,
        quantizable=sum(
            max(0, bytes_of(weight) - int(weight.numel() * BYTES_PER_VALUE["nf4"]))
            for weight in {layer.get_parameter("weight") for layer in quantizable(backbone.hf_model)}
        ),
        block=tokens * per_token * value,
        between=tokens * config.hidden_size * 4,
        blocks=blocks,
    )


def _remedies(sizes: Sizes, recipe: Recipe, need: MemoryEstimate, free: int) -> str:
    lora = sizes._replace(trained=0, narrowed=sizes.narrowable)  # Its own values are too few to count.
    qlora = lora._replace(narrowed=sizes.quantizable)
    choices = {
        "--recompute": sizes.backward(recompute=True),
        "--method lora": lora.backward(recompute=False),
        "--method lora --recompute": lora.backward(recompute=True),
        "--method lora --recompute --quantize nf4": qlora.backward(recompute=True),
    }
    if not recipe.privacy:  # No zeroth-order step is private.
        full = sizes._replace(weights=sizes.in_fp32, trained=sizes.in_fp32)
        choices["--method hizoo or conmezo"] = full.forward(copies=1)
        choices["--method mezo, lozo, lozo-m, agzo or fzoo"] = full.forward()
    fitting = [f"{flags} ({_in_gb(size.total)})" for flags, size in choices.items() if size.total <= free]
    if need._replace(activations=0).total < free:
        fitting.insert(0, "a lower --micro-batch-size or --max-length")
    return f"These would fit: {'; '.join(fitting)}." if fitting else "Choose a smaller --model."


def _in_gb(size: int) -> str:
    return f"{size / 2**30:,.1f} GB"
