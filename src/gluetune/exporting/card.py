"""The model card, and the example in it."""

import inspect
import re
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from gluetune.analysis.terms import term_ids
from gluetune.exporting.checking import Check
from gluetune.exporting.folder import MANIFEST
from gluetune.exporting.formats import Format
from gluetune.runs.record import Record

# What a caller must do by hand, for each filter in the inputs of a benchmark that can be exported.
_PREPARATIONS = {
    "question": "begin it with a capital and end it with one question mark",
    "no_tags": "remove `<b>` and `</b>`, and turn `<br>` into a space",
    "marked": "write the first word in question as `* word *`, and a second in the same text as `# word #`",
}


def _as_code(text: object) -> str:
    """Users' text as a code span on one line, where neither Markdown nor HTML is read."""
    line = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", str(text))
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


_TEMPLATES = Environment(
    loader=PackageLoader("gluetune.exporting"),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {"code": _as_code, "repr": repr}


@dataclass(frozen=True)
class Card:
    record: Record
    format: Format
    quantize: str | None
    remote_code: bool

    def example(self, folder: Path = Path()) -> str:
        """Python that loads the export in `folder` and defines `predict(rows)`."""
        return _TEMPLATES.get_template("example.py.jinja").render(
            format=self.format,
            folder=str(folder),
            manifest=MANIFEST,
            kind=self.record.task.kind,
            paired=len(self.record.task.inputs) > 1,
            term_ids=None
            if self.record.recipe["model"]
            else re.sub(" *# noqa.*", "", inspect.getsource(term_ids)),
            trust=", trust_remote_code=True" if self.remote_code else "",
        )

    def text(self, check: Check) -> str:
        record = self.record
        inputs = "".join(record.task.inputs)
        return _TEMPLATES.get_template("card.md.jinja").render(
            format=self.format,
            quantize=self.quantize,
            record=record,
            task=record.task,
            result=record.result,
            from_hub=record.backbone and not Path(record.backbone.id).is_absolute(),
            preparations={name: how for name, how in _PREPARATIONS.items() if f"|{name}}}" in inputs},
            check=check,
            example=self.example(),
            manifest=MANIFEST,
        )
