"""Transfer learning: methods that train on source tasks first, and start the target task from the result."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gluetune.methods.peft import ONE_PROMPT, PROMPT_DEFAULTS, PromptOptions
from gluetune.recipes.arguments import PathText
from gluetune.recipes.spec import Options, Rate, Several, Spec
from gluetune.recipes.stages import StagedOptions

Sentence = Annotated[str, Field(pattern=r"\S")]
#: Sentences have commas, so `--set` spells several as `a|b|c`.
Sentences = Annotated[
    tuple[Sentence, ...], BeforeValidator(lambda value: value.split("|") if isinstance(value, str) else value)
]


class SpotOptions(StagedOptions, PromptOptions):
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


class AttemptOptions(StagedOptions, PromptOptions):
    bottleneck: int = Field(100, ge=1)
    """The attention network's inner width."""
    temperature: float | None = Field(None, gt=0)
    """Divides the attention's scores. Unless given, the model's width times e."""
    attention_rate: float = Field(1.0, ge=0)
    """The attention network learns at this multiple of the run's rate."""
    pretrain_attention: bool = False
    """Start the attention network from a joint run on the sources."""


class MptOptions(StagedOptions, PromptOptions):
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


_HERE = "gluetune.methods.transfer"
_FROZEN = {"trains", "frozen_backbone"}
_SOURCE_PROMPTS = ONE_PROMPT | {"pairs": "its sources' prompts must learn from labels, and not from pairs"}
_ONE_DESCRIPTION = ONE_PROMPT | {"several_tasks": "its prompt describes one task"}
_PART: dict[str, Any] = {"slot": "part", "needs": {"layers", "updates"}}
_PROMPT_PART = {**_PART, **PROMPT_DEFAULTS, "has": {*_FROZEN, "soft_prompt"}, "bars": _SOURCE_PROMPTS}
_MPT, _PEMT, _MIXDA = (f"https://arxiv.org/abs/{id}" for id in ("2303.02861", "2402.15082", "2306.05406"))

SPECS = (
    Spec(
        name="spot",
        summary="Prompt tuning that starts from a prompt learned on source tasks, given or retrieved.",
        build=f"{_HERE}.spot:Spot",
        stages=f"{_HERE}.spot:train_sources",
        options=SpotOptions,
        paper="https://arxiv.org/abs/2110.07904",
        **_PROMPT_PART,
    ),
    Spec(
        name="attempt",
        summary="Give each row its own prompt, by attention over the sources' prompts and a trained one.",
        build=f"{_HERE}.attempt:Attempt",
        stages=f"{_HERE}.attempt:train_sources",
        options=AttemptOptions,
        settings={"mixture": {"batches": "mixed"}},
        paper="https://arxiv.org/abs/2205.11961",
        **_PROMPT_PART,
    ),
    Spec(
        name="mpt",
        summary="Start from one prompt distilled from the sources' prompts, scaled by a rank-one matrix.",
        build=f"{_HERE}.mpt:Mpt",
        stages=f"{_HERE}.mpt:train_sources",
        options=MptOptions,
        paper=_MPT,
        **_PROMPT_PART,
    ),
    Spec(
        name="mpt-source",
        summary="mpt's second stage: distil each task's prompt into one that the tasks share.",
        build=f"{_HERE}.mpt:MptSource",
        stages=f"{_HERE}.mpt:train_teachers",
        options=MptOptions,
        has={*_FROZEN, "soft_prompt", "part_state"},
        bars=_SOURCE_PROMPTS | {"skips_tokens": "it compares every token's last state"},
        settings={"mixture": {"batches": "several", "cap": 2**18}},
        paper=_MPT,
        **PROMPT_DEFAULTS,
        **_PART,
    ),
    Spec(
        name="pemt",
        summary="Mix the sources' frozen experts in every feed-forward layer, by gates that read a prompt.",
        build=f"{_HERE}.pemt:Pemt",
        stages=f"{_HERE}.pemt:train_sources",
        options=PemtOptions,
        has={*_FROZEN, "soft_prompt", "edits_ffn", "mixes_examples"},
        bars=_ONE_DESCRIPTION | {"skips_tokens": "the last gate reads the prompt"},
        rates={"adamw": Rate(3e-4, power=2, text_to_text=3e-4)},
        paper=_PEMT,
        **_PART,
    ),
    Spec(
        name="pemt-source",
        summary="pemt's first stage: train a task's prompt, and its expert in every feed-forward layer.",
        build=f"{_HERE}.pemt:PemtSource",
        stages=f"{_HERE}.pemt:describe_source",
        options=PemtSourceOptions,
        has={*_FROZEN, "soft_prompt", "edits_ffn"},
        bars=_ONE_DESCRIPTION,
        rates={"adamw": Rate(5e-4, power=1, text_to_text=5e-4)},
        paper=_PEMT,
        **_PART,
    ),
    Spec(
        name="mixda",
        summary="Learn adapters from unlabelled text, each --source's or the task's own, and then gate them.",
        build=f"{_HERE}.mixda:Mixda",
        stages=f"{_HERE}.mixda:train_domains",
        options=MixdaOptions,
        has={*_FROZEN, "edits_ffn"},
        rates={"adamw": Rate(3e-4, power=2, text_to_text=3e-4)},
        paper=_MIXDA,
        **_PART,
    ),
    Spec(
        name="mixda-domain",
        summary="mixda's first stage: adapters in place of a few feed-forward layers learn a domain's text.",
        build=f"{_HERE}.mixda:MixdaDomain",
        options=DomainOptions,
        has={*_FROZEN, "edits_ffn"},
        bars={"skips_tokens": "it compares layers at every token"},
        includes=("language-model", "redrawn"),
        settings={"adamw": {"weight_decay": 0.05}},
        rates={"adamw": Rate(5e-4, power=2, text_to_text=5e-4)},
        paper=_MIXDA,
        **_PART,
    ),
    Spec(
        name="language-model",
        slot="readout",
        summary="The model's own pretraining task, on unlabelled text. The readout of mixda's first stage.",
        build="gluetune.readouts.language_model:language_model",
        bars={"learns_from_teacher": "it has no answers for a teacher to give"},
    ),
    Spec(
        name="redrawn",
        slot="feed",
        summary="Shuffled batches with dynamic masking, for mixda's first stage.",
        build=f"{_HERE}.mixda:redrawn",
    ),
)
