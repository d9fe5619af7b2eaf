"""Transfer learning: methods that train on source tasks first, and start the target task from the result."""

from typing import Any

from gluetune.methods.peft import ONE_PROMPT, PROMPT_DEFAULTS
from gluetune.methods.transfer import options
from gluetune.recipes.spec import Rate, Spec

_HERE = "gluetune.methods.transfer"
_FROZEN = {"trains", "frozen_backbone"}
_SOURCE_PROMPTS = ONE_PROMPT | {"pairs": "its sources' prompts must learn from labels, and not from pairs"}
_ONE_DESCRIPTION = ONE_PROMPT | {"several_tasks": "its prompt describes one task"}
_PART: dict[str, Any] = {"slot": "part", "needs": {"layers", "updates"}}
_MPT, _PEMT, _MIXDA = (f"https://arxiv.org/abs/{id}" for id in ("2303.02861", "2402.15082", "2306.05406"))

SPECS = (
    Spec(
        name="spot",
        summary="Prompt tuning that starts from a prompt learned on source tasks, given or retrieved.",
        build=f"{_HERE}.spot:Spot",
        stages=f"{_HERE}.spot:train_sources",
        options=options.SpotOptions,
        has={*_FROZEN, "soft_prompt"},
        bars=_SOURCE_PROMPTS,
        paper="https://arxiv.org/abs/2110.07904",
        **PROMPT_DEFAULTS,
        **_PART,
    ),
    Spec(
        name="attempt",
        summary="Give each row its own prompt, by attention over the sources' prompts and a trained one.",
        build=f"{_HERE}.attempt:Attempt",
        stages=f"{_HERE}.attempt:train_sources",
        options=options.AttemptOptions,
        has={*_FROZEN, "soft_prompt"},
        bars=_SOURCE_PROMPTS,
        settings={"mixture": {"batches": "mixed"}},
        paper="https://arxiv.org/abs/2205.11961",
        **PROMPT_DEFAULTS,
        **_PART,
    ),
    Spec(
        name="mpt",
        summary="Start from one prompt distilled from the sources' prompts, scaled by a rank-one matrix.",
        build=f"{_HERE}.mpt:Mpt",
        stages=f"{_HERE}.mpt:train_sources",
        options=options.MptOptions,
        has={*_FROZEN, "soft_prompt"},
        bars=_SOURCE_PROMPTS,
        paper=_MPT,
        **PROMPT_DEFAULTS,
        **_PART,
    ),
    Spec(
        name="mpt-source",
        summary="mpt's second stage: distil each task's prompt into one that the tasks share.",
        build=f"{_HERE}.mpt:MptSource",
        stages=f"{_HERE}.mpt:train_teachers",
        options=options.MptOptions,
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
        options=options.PemtOptions,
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
        options=options.PemtSourceOptions,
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
        options=options.MixdaOptions,
        has={*_FROZEN, "edits_ffn"},
        rates={"adamw": Rate(3e-4, power=2, text_to_text=3e-4)},
        paper=_MIXDA,
        **_PART,
    ),
    Spec(
        name="mixda-domain",
        summary="mixda's first stage: adapters in place of a few feed-forward layers learn a domain's text.",
        build=f"{_HERE}.mixda:MixdaDomain",
        options=options.DomainOptions,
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
