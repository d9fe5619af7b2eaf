"""The declaration of one piece of a method."""

import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

#: In the order in which pieces are attached. The task and a transformer are there only for their traits.
Slot = Literal[
    "task",
    "vectors",
    "backbone",
    "bundle",
    "readout",
    "part",
    "schedule",
    "term",
    "feed",
    "step",
    "course",
    "shortcut",
]
#: The slots whose parts prediction does not need.
TRAINING_ONLY: tuple[Slot, ...] = ("schedule", "term")

#: What a piece may have, need or bar, with the words that a refusal uses for it.
TRAITS = {
    "gradients": "backpropagation",
    "updates": "a step that updates weights",
    "measured_rate": "a step that measures its own default rate",
    "trains": "weights to train",
    "frozen_backbone": "a frozen backbone",
    "layers": "a model family whose layers gluetune can find",
    "transformer": "a pretrained transformer",
    "attention_scores": "a model family whose attention scores gluetune can reach, block by block",
    "encoder": "an encoder that gluetune packs, such as BERT or RoBERTa",
    "words": "one of the small models over word vectors, such as --model cnn",
    "encoder_decoder": "an encoder-decoder",
    "teacher": "a teacher (--teacher)",
    "learns_from_teacher": "a method that learns from a teacher",
    "cut": "a student that is cut from its teacher",
    "quantised": "quantised layers",
    "pretrained_answers": "a readout that answers without training (prompted or entailment)",
    "linear_head": "a readout that ends in a linear layer",
    "head": "the head readout",
    "solves": "a part that solves for the head",
    "own_backbone": "no pretrained model",
    "nli": "a model that was trained on natural language inference",
    "shared_answers": "a task whose rows share their possible answers",
    "classes": "a task with named classes",
    "one_class": "a task with one class per row",
    "pairs": "a readout that compares pairs of rows",
    "views": "a readout that compares two views of each row",
    "several_tasks": "several tasks",
    "budget": "a privacy budget (--epsilon)",
    "clients": "clients (--simulate-clients, or `gluetune federate`)",
    "mixes_examples": "a loss or a pass in which one row's result depends on the others",
    "no_training": "answers that come from the pretrained model alone",
    "data_state": "state that is learned from the rows outside the gradient",
    "part_state": "state that a part keeps beside the weights",
    "experts": "a mixture of experts",
    "edits_ffn": "an edit of the feed-forward layers",
    "lora_updates": "LoRA's low-rank updates",
    "mean_pooling": "a head that reads the mean of the tokens",
    "dynamic_graph": "a network whose computation graph differs from text to text",
    "soft_prompt": "a soft prompt",
    "reduced_precision": "reduced precision",
    "skips_tokens": "skipping unread tokens in the last block",
}

_Item = TypeVar("_Item")
_BASE_WIDTH = 768
_WIDTH_RATIOS = (0.25, 4.0)


def _split_commas(value: Any) -> Any:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


#: A list option, which `--set` may spell as `a,b,c`.
Several = Annotated[tuple[_Item, ...], BeforeValidator(_split_commas)]


class Options(BaseModel):
    """A piece's own settings. `--set`, `--config` and `gluetune methods` all come from the fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


@dataclass(frozen=True)
class Rate:
    """A default learning rate: `base` for a model 768 wide, times `(768 / width) ** power`."""

    base: float
    power: float = 0.0
    #: T5's weights are far larger than an encoder's, so it may need a rate of its own.
    text_to_text: float | None = None

    def at(self, width: int, *, text_to_text: bool) -> float:
        if text_to_text and self.text_to_text:
            return self.text_to_text
        ratio = min(max(_BASE_WIDTH / width, _WIDTH_RATIOS[0]), _WIDTH_RATIOS[1])
        return float(f"{self.base * ratio**self.power:.2g}")


@dataclass(frozen=True, kw_only=True)
class Spec:
    name: str
    slot: Slot
    summary: str = ""
    #: What makes the piece: a class, or `module:name` so that declaring it imports nothing heavy.
    build: str | Callable[..., Any] | None = None
    options: type[Options] = Options
    has: Collection[str] = ()
    #: Traits that another piece must have.
    needs: Collection[str] = ()
    #: Traits that no other piece may have, each with the reason.
    bars: Mapping[str, str] = field(default_factory=dict)
    #: Pieces that this one is made of.
    includes: Sequence[str] = ()
    #: Pieces that come with this one, each unless it would clash or lack what it needs.
    prefers: Sequence[str] = ()
    #: A trait of the run, such as `budget`, that adds this piece although `--method` does not name it.
    switched_on_by: str | None = None
    #: By piece, the options that this one changes the defaults of.
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: By trait, the defaults that this one's own options take where the run has it.
    defaults_with: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: The values that these options have in a stored run that was trained before the option existed.
    stored_defaults: Mapping[str, Any] = field(default_factory=dict)
    #: Is attached before the other pieces of its slot, because it changes what they build on. Among such
    #: pieces, a higher number goes first.
    first: int = 0
    #: Is attached after the other pieces of its slot, because it depends on what they train.
    last: bool = False
    #: `check(options, config)` refuses what a model's configuration rules out, before its weights load.
    check: Callable[[Any, Any], None] | None = None
    #: `settle(options)` gives those of its options that follow from a file, which a run must outlive.
    settle: str | Callable[[Any], Mapping[str, Any]] | None = None
    #: A rate suits a part and a step together. Either may give it, under the other's name.
    rates: Mapping[str, Rate] = field(default_factory=dict)
    #: Multiplies the default rate. A step's applies to AdamW's rate, where neither it nor the part has one.
    rate_factor: float | None = None
    #: A function, or its `module:name`, that trains what this method starts from. See `recipes.stages`.
    stages: str | Callable[..., Any] | None = None
    #: `rows(options, lab)` gives the training rows, with notes on them or more of them. Likewise.
    rows: str | Callable[..., Any] | None = None
    #: The model that it runs on unless told: a small model's name, or `teacher` for the teacher's own.
    model: str | None = None
    #: For a step, how many of it a run makes unless told, where passes over the data are no guide.
    steps: int | None = None
    #: For a step without gradients, how many copies of the trained values it keeps.
    copies: int = 0
    #: `epochs(rows, classes)` gives the passes over the data that a run with this piece makes unless told.
    epochs: Callable[[float, int], float] | None = None
    paper: str | None = None

    def make(self, *arguments: Any) -> Any:
        if self.build is None:
            raise TypeError(f"{self.name} declares nothing to build")
        return imported(self.build)(*arguments)


def imported(function: str | Callable[..., Any]) -> Callable[..., Any]:
    return pkgutil.resolve_name(function) if isinstance(function, str) else function
