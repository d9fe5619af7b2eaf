"""Multi-task learning: recipes that train one model on several tasks at once."""

from pydantic import Field

from gluetune.recipes.spec import Options, Several, Spec

_HERE = "gluetune.methods.multitask"


class MetalOptions(Options):
    slices: Several[str] = Field(("but", "however", "although", "not", "n't", "no", "never"), min_length=1)
    """The words or endings that define the slices. A slice is the rows that contain one of them."""


SPECS = (
    Spec(
        name="interleaved",
        slot="feed",
        summary="Cut each task into batches, and take them all once per epoch in a random order.",
        build=f"{_HERE}.task_mixing:interleaved",
    ),
    Spec(
        name="mt-dnn",
        slot="bundle",
        summary="One encoder and a head per task, on interleaved batches under Adamax.",
        needs={"several_tasks", "gradients"},
        includes=("interleaved",),
        settings={
            "adamw": {"optimiser": "adamax", "warmup": 0.1, "weight_decay": 0},
            "distill": {"hard": 0.5, "soft": 0.5, "temperature": 1},
        },
        rate_factor=1.7,
        paper="https://arxiv.org/abs/1901.11504",
    ),
    Spec(
        name="muppet",
        slot="term",
        summary="Mix the tasks in every step by their sizes, put their losses on one scale, and add r3f.",
        build=f"{_HERE}.task_mixing:Muppet",
        needs={"several_tasks"},
        includes=("mixture", "r3f"),
        settings={"mixture": {"batches": "mixed", "cap": 2**40}},
        paper="https://arxiv.org/abs/2101.11038",
    ),
    Spec(
        name="metal",
        slot="term",
        summary="Train a further head on each slice of hard rows, beside the one that predicts.",
        build=f"{_HERE}.metal:Metal",
        options=MetalOptions,
        has={"mixes_examples"},
        needs={"gradients", "head", "linear_head"},
        includes=("interleaved",),
        paper="https://arxiv.org/abs/1810.02840",
    ),
)
