"""The options of the transfer methods, kept apart from their code so that listing them imports no torch."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from gluetune.methods.peft import PromptOptions
from gluetune.recipes.arguments import PathText
from gluetune.recipes.spec import Options, Several
from gluetune.recipes.stages import StagedOptions

Sentence = Annotated[str, Field(pattern=r"\S")]
#: Sentences have commas, so `--set` spells several as `a|b|c`.
Sentences = Annotated[
    tuple[Sentence, ...], BeforeValidator(lambda value: value.split("|") if isinstance(value, str) else value)
]


class StagedPromptOptions(StagedOptions, PromptOptions):
    pass


class SpotOptions(StagedPromptOptions):
    retrieval: Literal["none", "average", "best", "mixture"] = "none"
    """Learn all sources as one mixture, or rank them by similarity to the task and use the top ones: their
    prompts' weighted average, the one that then tunes best, or a mixture of them and the task."""
    top: int | None = Field(None, ge=1)
    """How many sources retrieval keeps. Unless given, 3, or 12 for a mixture."""
    similarity: Literal["mean", "token"] = "mean"
    """The cosine of two prompts' mean rows, or the mean cosine over all pairs of their rows."""
    early_steps: int = Field(250, ge=1)
    """Retrieval compares prompts after this many steps."""
    weights: tuple[float, ...] = ()
    """Each source's weight in the initial prompt, which the run fills in."""


class AttemptOptions(StagedPromptOptions):
    bottleneck: int = Field(100, ge=1)
    """The attention network's inner width."""
    temperature: float | None = Field(None, gt=0)
    """Divides the attention's scores. Unless given, the model's width times e."""
    attention_rate: float = Field(1.0, ge=0)
    """The attention network learns at this multiple of the run's rate."""
    pretrain_attention: bool = False
    """Start the attention network from a joint run on the sources."""


class MptOptions(StagedPromptOptions):
    distillation: float = Field(0.9, ge=0)
    """λ, the weight of the teachers' outputs and states in the source stage. 0 saves their pass."""
    temperature: float = Field(2.0, gt=0)
    """The distillation temperature, which divides the teacher's and the student's logits."""
    vector_rate: float | None = Field(None, ge=0)
    """u and v learn at this multiple of the run's rate. Unless given, 4/3, or on T5 a 25th."""


class PemtSourceOptions(Options):
    rank: int = Field(64, ge=1)
    """The rank of each low-rank expert."""
    description: Sentence | None = None
    """The sentence whose embeddings start the task's prompt. Unless given, one made from the task."""


class PemtOptions(StagedOptions, PemtSourceOptions):
    source_descriptions: Sentences = ()
    """A description of each --source, in order and joined by |."""
    width: int | None = Field(None, ge=1)
    """The task adapters' bottleneck. Unless given, a 16th of the model's width."""
    sparsity: float = Field(0.1, ge=0)
    """The weight of the task sparsity loss."""


class DomainOptions(Options):
    layers: Several[Annotated[int, Field(ge=0)]] = ()
    """The blocks that get a domain adapter, from 0. Unless given, those 7/24 and 11/24 of the way up."""
    knowledge: float = Field(0.5, ge=0)
    """The weight of the language-modelling loss on domain text, beside 1 for the loss on general text."""


class MixdaOptions(StagedOptions, DomainOptions):
    general: PathText | None = None
    """A task or a file of general text. Unless given, each domain's own. --source names the domains."""
    width: int | None = Field(None, ge=1)
    """The task adapters' bottleneck. Unless given, a 16th of the model's width."""
    gate: Literal["paper", "code"] = "paper"
    """`paper` is two layers and a sigmoid on the attention's output. `code` is four layers and a softmax."""
