"""Checkpoints: all that a stopped run needs to resume, in one file so that it is always consistent."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import torch
from pydantic import BaseModel, ValidationError
from safetensors.torch import save_file
from torch import Tensor

from gluetune.runs.folder import damaged
from gluetune.runs.weights import writing_weights
from gluetune.training.build import read_tensors
from gluetune.training.state import TrainerState

Tensors = dict[str, Tensor]
_Model = TypeVar("_Model", bound=BaseModel)
_STATE_KEY = "position"


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file atomically."""
    with writing_weights(path) as draft:
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, draft)


def as_tensor(content: BaseModel) -> Tensor:
    """Return a pydantic model's JSON as a tensor of bytes, so that it can travel among other tensors."""
    return torch.frombuffer(bytearray(content.model_dump_json().encode()), dtype=torch.uint8)


def from_tensor(schema: type[_Model], tensor: Tensor) -> _Model:
    """Read back what `as_tensor` made."""
    return schema.model_validate_json(tensor.numpy().tobytes())


def flattened(sections: Mapping[str, Tensors]) -> Tensors:
    """Join groups of tensors into one mapping, with keys of the form `section:name`."""
    return {
        f"{section}:{name}": tensor for section, group in sections.items() for name, tensor in group.items()
    }


def sectioned(flat: Tensors) -> dict[str, Tensors]:
    """Split what `flattened` made back into its groups."""
    sections: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in flat.items():
        section, _, name = key.partition(":")
        sections[section][name] = tensor
    return sections


def write_checkpoint(path: Path, state: TrainerState, sections: Mapping[str, Tensors]) -> None:
    """Write the trainer's progress and a strategy's groups of tensors to one file."""
    write_tensors(path, flattened(sections) | {_STATE_KEY: as_tensor(state)})


def read_checkpoint(path: Path) -> tuple[TrainerState, dict[str, Tensors]]:
    """Read back what `write_checkpoint` wrote."""
    flat = read_tensors(path)
    try:
        state = from_tensor(TrainerState, flat.pop(_STATE_KEY))
    except (KeyError, ValidationError) as error:
        raise damaged(path, "it does not say which step it is from") from error
    return state, sectioned(flat)
