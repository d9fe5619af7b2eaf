"""A paraphrase of each training row, from a column or from a model on this machine."""

from collections.abc import Sequence
from typing import Any

import torch

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.seeds import derive, seeded
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.methods.few_shot import LmCppfOptions
from gluetune.progress import progress
from gluetune.recipes.stages import StageRunner
from gluetune.tasks.task import Example

_AT_ONCE, _LONGEST = 16, 256
# Greedy decoding mostly repeats its input.
_SAMPLING = {"do_sample": True, "top_p": 0.9, "temperature": 0.8}


def paraphrased_rows(options: LmCppfOptions, lab: StageRunner) -> list[Example]:
    """Of a pair, the first text is paraphrased."""
    field, column = lab.tasks[0].fields[0], options.column
    if column and not lab.tasks[0].columns:
        raise UsageError("bad_option", f"{lab.tasks[0].name} has no further columns. Drop lm-cppf.column.")
    if column and not lab.rows[0].tags:
        raise UsageError("bad_option", f"--init-from does not pass on lm-cppf.column={column}. Set it again.")
    given = [(row.tags or {}).get(column or "", "") for row in lab.rows]
    lacking = [row.fields[field] for row, own in zip(lab.rows, given, strict=True) if not own]
    written: Sequence[str] = ()
    if lacking:
        writer = Pretrained.find(options.paraphraser)
        key = [writer.revision, options.instruction, lacking]
        written = lab.remembered("paraphrases", key, lambda: _written(writer, options.instruction, lacking))
    rest = iter(written)
    return [
        row.noting(paraphrase={**row.fields, field: own or next(rest) or row.fields[field]})
        for row, own in zip(lab.rows, given, strict=True)
    ]


@torch.no_grad()
def _written(writer: Pretrained, instruction: str, texts: Sequence[str]) -> list[str]:
    if writer.language_model != "seq2seq":
        raise UsageError(
            "bad_option", f"lm-cppf.paraphraser is {writer.id}, which is no T5. Give one, or a column."
        )
    log.info("Writing %s paraphrases with %s.", f"{len(texts):,}", writer.id)
    model: Any = writer.load_stock("seq2seq")[0]
    tokenizer: Any = writer.tokenizer
    found = []
    with progress("Paraphrasing", len(texts)) as show:
        for start in range(0, len(texts), _AT_ONCE):
            prompts = [
                instruction.replace("{text}", text.strip()) for text in texts[start : start + _AT_ONCE]
            ]
            inputs = tokenizer(
                prompts, padding=True, truncation=True, max_length=_LONGEST, return_tensors="pt"
            )
            with seeded(derive("paraphrases", start)):
                ids = model.generate(**inputs, max_new_tokens=inputs["input_ids"].shape[1], **_SAMPLING)
            found += [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
            show(len(found), "")
    return found
