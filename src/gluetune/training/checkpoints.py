"""All that a stopped run needs to go on, in one file so that its pieces always belong together."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from gluetune.files import replacing
from gluetune.runs.folder import damaged
from gluetune.training.build import read_tensors

Tensors = dict[str, Tensor]
_Model = TypeVar("_Model", bound=BaseModel)
_POSITION = "position"


class TrainerState(BaseModel):
    """How far training has come."""

    step: int = 0
    rows: int = 0
    train_seconds: float = 0.0
    seconds: float = 0.0
    best_step: int | None = None
    best_score: float | None = None
    #: The ids of the rows that lost text to the length limit.
    cut: set[str] = set()
    #: The log may be ahead of the checkpoint, and is cut back to this length.
    log_bytes: int = 0


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with replacing(path) as draft:
        try:
            save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, draft)
        except SafetensorError as error:
            # safetensors reports the operating system's errors only in its own message.
            if not (found := re.search(r"os error (\d+)", str(error))):
                raise
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error


def as_tensor(content: BaseModel) -> Tensor:
    return torch.frombuffer(bytearray(content.model_dump_json().encode()), dtype=torch.uint8)


def from_tensor(schema: type[_Model], tensor: Tensor) -> _Model:
    return schema.model_validate_json(tensor.numpy().tobytes())


def flattened(sections: Mapping[str, Tensors]) -> Tensors:
    return {f"{section}:{name}": tensor for section, own in sections.items() for name, tensor in own.items()}


def sectioned(flat: Tensors) -> dict[str, Tensors]:
    sections: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in flat.items():
        section, _, name = key.partition(":")
        sections[section][name] = tensor
    return sections


def write_checkpoint(path: Path, position: TrainerState, sections: Mapping[str, Tensors]) -> None:
    write_tensors(path, flattened(sections) | {_POSITION: as_tensor(position)})


def read_checkpoint(path: Path) -> tuple[TrainerState, dict[str, Tensors]]:
    flat = read_tensors(path)
    try:
        position = from_tensor(TrainerState, flat.pop(_POSITION))
    except (KeyError, ValidationError) as error:
        raise damaged(path, "it does not say which step it is from") from error
    return position, sectioned(flat)
