"""Load a checkpoint's matrices in their stored type, quantise them, and foresee the memory that takes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from gluetune.backbones import storage
from gluetune.backbones.compact import keep_in
from gluetune.backbones.matmul import replace_matmul
from gluetune.core.memory import release_mapped_pages
from gluetune.progress import progress
from gluetune.recipes.options import Quantize

#: A checkpoint's tensors by name, with their shapes and types but no values.
Header = Mapping[str, Tensor]

_NARROW = (torch.bfloat16, torch.float16)
_IN_BLOCK = re.compile(r"\.\d+\.")


def _is_plain_linear(module: nn.Module) -> bool:
    """Return whether the module is known to use its weight only for one product. A subclass may not."""
    return type(module) in (nn.Linear, Conv1D)


@contextmanager
def in_stored_types(header: Header) -> Iterator[None]:
    """Make a model that is loaded in fp32 within the block keep its 16-bit matrices as they are.

    transformers loads each tensor in the type of the empty parameter that awaits it. Asking it for a 16-bit
    model instead would also round what the model computes as it is built, such as Gemma's embedding scale.
    Tensors are matched by shape, since transformers may rename them.
    """
    types: dict[torch.Size, set[torch.dtype]] = defaultdict(set)
    for tensor in header.values():
        types[tensor.shape].add(tensor.dtype)
    narrow = {shape: dtype for shape, (dtype, *others) in types.items() if dtype in _NARROW and not others}

    def narrowed(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        suits = name == "weight" and (_is_plain_linear(module) or isinstance(module, nn.Embedding))
        if suits and parameter is not None and parameter.is_meta and parameter.dtype == torch.float32:
            dtype = narrow.get(parameter.shape)
            return nn.Parameter(parameter.to(dtype)) if dtype else None
        return None

    with register_module_parameter_registration_hook(narrowed):  # type: ignore[arg-type]
        yield


def compact(hf_model: PreTrainedModel, missing: set[str], quantize: Quantize | None) -> None:
    """Quantise the blocks' linear layers if asked, and make each other 16-bit matrix a `CompactWeight`.

    The weights that the checkpoint lacked, which `missing` names, will train, and become fp32.
    """
    if quantize:
        _quantize(hf_model, missing, quantize)
    for name, parameter in hf_model.named_parameters():
        if parameter.dtype in _NARROW and name in missing:
            parameter.data = parameter.data.float()
        elif parameter.dtype in _NARROW:
            keep_in(parameter, storage.Floats.of(parameter.data))


def quantizable(hf_model: PreTrainedModel) -> list[nn.Module]:
    """Return the linear layers inside the blocks. Embeddings and heads lose too much when quantised."""
    layers = hf_model.base_model.named_modules(prefix="base")
    return [layer for path, layer in layers if _is_plain_linear(layer) and _IN_BLOCK.search(path)]


def _quantize(hf_model: PreTrainedModel, missing: set[str], format: Quantize) -> None:
    new = {weight for name, weight in hf_model.named_parameters() if name in missing}
    layers = [layer for layer in quantizable(hf_model) if layer.weight not in new]
    weights = list(dict.fromkeys(layer.get_parameter("weight") for layer in layers))
    with progress(f"Quantising to {format}", len(weights)) as show_progress:
        for done, weight in enumerate(weights, 1):
            values = weight.data
            keep_in(weight, storage.quantized(values, format))
            release_mapped_pages(values)
            show_progress(done, "")
    for layer in layers:  # A layer that has a kernel is left alone by whatever would copy its weight.
        replace_matmul(layer, partial(type(layer).forward, layer))


def bytes_when_loaded(header: Header, quantize: Quantize | None) -> int:
    """Estimate the memory that a checkpoint's weights take while they are frozen."""

    def per_value(name: str, tensor: Tensor) -> float:
        if not tensor.is_floating_point():
            return tensor.element_size()
        if tensor.ndim != 2 or "expert" in name:  # transformers stacks a block's experts, which stay fp32.
            return 4
        if quantize and _IN_BLOCK.search(name):
            return storage.BYTES_PER_VALUE[quantize]
        return min(tensor.element_size(), 4)

    return math.ceil(sum(tensor.numel() * per_value(name, tensor) for name, tensor in header.items()))
