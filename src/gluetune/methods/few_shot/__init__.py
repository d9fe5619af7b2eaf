"""Few-shot methods, which put a task to the model in a form that needs few labelled rows."""

from pydantic import Field

from gluetune.methods.basic import AdamWOptions
from gluetune.readouts.options import WordingOptions
from gluetune.recipes.spec import Options, Several, Spec

_HERE = "gluetune.methods.few_shot"


class EflOptions(Options):
    hypothesis: str | None = Field(None, pattern=r"\{choice")
    """The description of a class, whose word stands at `{choice}`. Unless given, a benchmark's own prompt."""
    words: Several[str] | None = None
    """One word or phrase per class, in order. Unless given, a benchmark's label words, or the class names."""


class LmCppfOptions(WordingOptions):
    column: str | None = None
    """The table's column that holds a paraphrase of each text. Rows without one get the paraphraser's."""
    paraphraser: str = "google/flan-t5-base"
    """An instruction-tuned encoder-decoder, which runs on this machine."""
    instruction: str = Field("Paraphrase this sentence: {text}", pattern=r"\{text\}")
    """What the paraphraser is told. `{text}` stands for the row's text."""
    temperature: float = Field(0.07, gt=0)
    """τ, the temperature of the contrastive loss."""
    draws: int = Field(4, ge=1)
    """A prediction is the mean over this many draws of demonstrations."""


class DualClOptions(Options):
    words: Several[str] | None = None
    """One token per class, in order. Unless given, a benchmark's label words, or the class names."""
    alpha: float = Field(0.5, ge=0, le=1)
    """α, the weight of the contrastive terms. The cross-entropy has weight 1 − α."""
    temperature: float = Field(0.1, gt=0)
    """τ, the temperature of the contrastive terms."""
    dropout: bool = False
    """Train with dropout, as the paper does. In a short run its noise hides how the label words differ."""
    label_position: int = Field(1, ge=0, le=1)
    """The position that the label words share. At the paper's 0, a sentence encoder takes them for [CLS]."""


SPECS = (
    Spec(
        name="efl",
        slot="readout",
        summary="Fine-tune an inference model to say whether the text entails a description of the class.",
        build=f"{_HERE}.efl:Efl",
        options=EflOptions,
        has={"pretrained_answers"},
        needs={"nli", "classes"},
        rate_factor=1 / 3,
        paper="https://arxiv.org/abs/2104.14690",
    ),
    Spec(
        name="lm-cppf",
        slot="readout",
        summary="A cloze prompt with demonstrations, and a contrastive loss on texts and their paraphrases.",
        build=f"{_HERE}.lm_cppf:LmCppf",
        rows=f"{_HERE}.paraphrases:add_paraphrases",
        options=LmCppfOptions,
        has={"mixes_examples", "data_state", "views"},
        needs={"encoder", "one_class"},
        bars={"several_tasks": "its demonstrations are of one task"},
        includes=("contrast-first",),
        rate_factor=1 / 3,
        paper="https://arxiv.org/abs/2305.18169",
    ),
    Spec(
        name="contrast-first",
        slot="step",
        summary="lm-cppf's step: one AdamW update for the contrastive loss, then one for the labels.",
        build=f"{_HERE}.lm_cppf:ContrastFirst",
        options=AdamWOptions,
        has={"gradients", "updates"},
        needs={"trains", "views"},
        rate_factor=1.0,
    ),
    Spec(
        name="dualcl",
        slot="readout",
        summary="Put the label words in the input, and contrast them with the text both ways.",
        build=f"{_HERE}.dualcl:DualCl",
        options=DualClOptions,
        has={"mixes_examples"},
        needs={"encoder", "one_class"},
        stored_defaults={"label_position": 0},
        paper="https://arxiv.org/abs/2201.08702",
    ),
)
