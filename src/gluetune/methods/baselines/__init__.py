"""Declarations of the quick baselines, which a fine-tuned model should have to beat."""

from typing import Literal

from pydantic import Field

from gluetune.readouts.options import EmbeddingOptions
from gluetune.recipes.spec import Options, Rate, Spec


class ProbeOptions(Options):
    """The options that `--set probe.KEY=VALUE` changes."""

    when: Literal["before", "after"] = "before"
    """With a method that also trains the backbone, whether the head is solved for before that or after."""
    rows_per_class: int | None = Field(None, ge=1)
    """Solve on a random sample of this many rows times the classes, and of at least 128, and not on all."""


class TfidfOptions(Options):
    """The options that `--set tfidf.KEY=VALUE` changes."""

    terms: int = Field(100_000, ge=1)
    """How many of the commonest terms to keep."""
    combining_marks: bool = True
    """Keep combining marks inside their words, and read composed and decomposed accents alike."""


_QUICK_ROWS_PER_CLASS, _SMALLEST_SAMPLE = 32, 128


def sample_size(rows_per_class: int, classes: int) -> int:
    """Return how many rows `probe` fits its head on, given `probe.rows_per_class`."""
    return max(_SMALLEST_SAMPLE, rows_per_class * classes)


def _quick_epochs(rows: float, classes: int) -> int:
    """Return the epochs of `quick`: 1, or 0 if the rows are so few that the probe has used them all."""
    return int(rows > sample_size(_QUICK_ROWS_PER_CLASS, classes))


SPECS = (
    Spec(
        name="quick",
        slot="part",
        summary="The least time to a good score: a solved head, then one pass of lora on the upper blocks.",
        build="gluetune.methods.baselines.probe:Quick",
        has={"favours_speed"},
        includes=("lora", "probe"),
        settings={
            "lora": {"upper": 0.5, "sites": ("query", "value", "ffn_in", "ffn_out")},
            "probe": {"rows_per_class": _QUICK_ROWS_PER_CLASS},
        },
        # A model that has learned inference has less left to learn, and pairs are long.
        settings_with={"nli": {"lora": {"upper": 0.33}}},
        rate_factor=2.0,
        epochs=_quick_epochs,
    ),
    Spec(
        name="tfidf",
        slot="readout",
        summary="A linear SVM on TF-IDF of words and character n-grams. It needs no pretrained model.",
        build="gluetune.methods.baselines.tfidf:Tfidf",
        options=TfidfOptions,
        stored_defaults={"combining_marks": False},
        has={"linear_head", "solves", "own_backbone"},
        needs={"shared_answers"},
        bars={"trains": "it has no backbone to train"},
        includes=("probe",),
        prefers=("no-steps",),
    ),
    Spec(
        name="probe",
        slot="part",
        summary="Solve for a linear head on a frozen sentence encoder. With +full, fine-tune from there.",
        build="gluetune.methods.baselines.probe:Probe",
        options=ProbeOptions,
        has={"solves", "data_state", "favours_speed"},
        needs={"linear_head", "shared_answers"},
        bars={"several_tasks": "it solves for one head"},
        prefers=("no-steps",),
        private_form="dp-probe",
        settings={"head": {"pooling": "own"}},
    ),
    Spec(
        name="l1-probe",
        slot="part",
        summary="probe with an L1 penalty, so that it reads few units. It is how the mLSTM transfers.",
        build="gluetune.methods.baselines.l1_probe:L1Probe",
        options=ProbeOptions,
        has={"solves", "data_state"},
        needs={"head", "linear_head", "shared_answers"},
        bars={"several_tasks": "it solves for one head", "solves": "both solve for the head"},
        prefers=("no-steps",),
        settings={"head": {"pooling": "own"}},
        paper="https://arxiv.org/abs/1704.01444",
    ),
    Spec(
        name="setfit",
        slot="readout",
        summary="Draw texts of one class together and the others apart, then solve for a head.",
        build="gluetune.methods.baselines.setfit:PairHead",
        options=EmbeddingOptions,
        stored_defaults={"pooling": "mean"},
        adapt="gluetune.readouts.head:follow_model",
        has={"linear_head", "pairs"},
        needs={"one_class", "updates"},
        includes=("pairs", "probe"),
        settings={"probe": {"when": "after"}},
        rates={"adamw": Rate(2e-5, power=1)},
        paper="https://arxiv.org/abs/2209.11055",
    ),
    Spec(
        name="pairs",
        slot="feed",
        summary="Each row with a random partner, of its own class half the time. SetFit's sampler.",
        build="gluetune.methods.baselines.setfit:pairs",
        needs={"pairs"},
    ),
)
