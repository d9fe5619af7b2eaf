"""Rendering an export's model card, and the Python example in it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from gluetune.analysis import terms
from gluetune.backbones.pretrained import Pretrained
from gluetune.exporting import provenance
from gluetune.exporting.checking import Check
from gluetune.exporting.folder import MANIFEST
from gluetune.exporting.formats import Format
from gluetune.exporting.samples import Sample
from gluetune.exporting.tokenizing import rigid_length
from gluetune.methods.small.head import most_characters
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import Record
from gluetune.tasks.task import VISIBLE_CHARACTER
from gluetune.training.pieces import pieces

# For each filter in a benchmark's input templates, how a user of the export prepares the text by hand.
_PREPARATIONS = {
    "question": "begin it with a capital and end it with one question mark",
    "no_tags": "remove `<b>` and `</b>`, and turn `<br>` into a space",
    "marked": "write the first word in question as `* word *`, and a second in the same text as `# word #`",
}
# The example of a TF-IDF export carries the source of these, so that it needs no gluetune.
_TERM_FUNCTIONS: list[Callable[..., object]] = [
    terms.blocks,
    terms.folded,
    terms.marks_in,
    terms.phrases,
    terms.phrase_ids,
    terms.term_ids,
]

_TEMPLATES = Environment(
    loader=PackageLoader("gluetune.exporting"),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.globals["visible_character"] = VISIBLE_CHARACTER.pattern
_TEMPLATES.filters |= {"code": provenance.as_code, "repr": repr, "last_part": provenance.last_part}


@dataclass(frozen=True)
class Card:
    """Renders the README.md of an export from the run's record."""

    record: Record
    recipe: Recipe
    pretrained: Pretrained | None
    format: Format
    quantize: str | None
    remote_code: bool

    def example(self, folder: Path = Path()) -> str:
        """Return Python source that loads the export in `folder` and defines `predict(rows)`."""
        recipe = self.recipe
        ((_, readout),) = pieces(recipe, "readout")
        reads_words = recipe.model and not self.pretrained
        return _TEMPLATES.get_template("example.py.jinja").render(
            format=self.format,
            folder=str(folder),
            manifest=MANIFEST,
            kind=self.record.task.kind,
            paired=len(self.record.task.inputs) > 1,
            term_options=None if recipe.model else readout,
            prefix=getattr(readout, "prefix", None),
            invisible=ascii(terms.INVISIBLE),
            term_functions="\n\n".join(map(inspect.getsource, _TERM_FUNCTIONS)),
            most_characters=most_characters(recipe.max_length or 0) if reads_words else None,
            rigid_length=rigid_length(self.pretrained),
            overrides=self.pretrained.family.overrides if self.pretrained else {},
            trust=", trust_remote_code=True" if self.remote_code else "",
        )

    def text(self, check: Check, sample: Sample) -> str:
        """Return the card as Markdown, with the result of the `check` that was made on `sample`."""
        record = self.record
        inputs = "".join(record.task.inputs)
        return _TEMPLATES.get_template("card.md.jinja").render(
            format=self.format,
            quantize=self.quantize,
            record=record,
            task=record.task,
            result=record.result,
            vector_options=next((options for _, options in pieces(self.recipe, "vectors")), None),
            from_hub=record.backbone and not Path(record.backbone.id).is_absolute(),
            training_rows=" ".join(provenance.training_rows(record)),
            scored_rows=record.result and provenance.scored_rows(record),
            guarantee=provenance.guarantee_of(record),
            warnings=provenance.public_warnings(record),
            preparations={name: how for name, how in _PREPARATIONS.items() if f"|{name}}}" in inputs},
            check=check,
            sample=sample,
            example=self.example(),
            manifest=MANIFEST,
        )
