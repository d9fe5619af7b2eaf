"""Opening a classifier or a T5 that was fine-tuned elsewhere."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from gluetune.data.tables.classes import parse_classes
from gluetune.data.tables.declaration import declare
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.pipeline.predictor import OpenModel, Predictor
from gluetune.recipes.arguments import Runtime
from gluetune.tasks.matching import TaskMapping
from gluetune.tasks.task import Kind, Task

if TYPE_CHECKING:
    from gluetune.backbones.pretrained import Pretrained


def open_fine_tuned(pretrained: "Pretrained", runtime: Runtime, table: TableOptions) -> OpenModel:
    """Open the checkpoint. `classes` is removed from `table`, since it names the checkpoint's outputs."""
    from gluetune.core.network import Network
    from gluetune.training.saved import load_classifier

    if not pretrained.labels and not pretrained.family.text_to_text:
        raise UsageError(
            "not_a_classifier",
            f"{pretrained.id} has no classification head. Train it, or score its answers to a prompt with "
            "--answer-by likelihood.",
        )
    given = table.pop("classes", None)
    classes = _name_outputs(pretrained, parse_classes(given) if given else ())
    kind: Kind = "number" if len(pretrained.labels) == 1 else "class"
    if pretrained.config.problem_type == "multi_label_classification":
        kind = "multilabel"

    def predictor(task: Task) -> Predictor:
        learned = replace(task, kind=kind, classes=classes) if pretrained.labels else task
        match = TaskMapping(learned, task)
        model, recipe = load_classifier(pretrained, learned, runtime)
        return Predictor([Network(model)], recipe, match, runtime.batch_size)

    table_task = None
    if pretrained.labels or classes:
        paired = table.get("text_pair") or "entailment" in map(str.casefold, classes)
        columns = dict.fromkeys(["text", "text_pair"] if paired else ["text"], ())
        table_task = replace(declare("table", kind, classes, columns), columns={})
    return OpenModel(table_task, predictor, pretrained.identified(), answers_in_words=not pretrained.labels)


def _name_outputs(pretrained: "Pretrained", given: tuple[str, ...]) -> tuple[str, ...]:
    """Return the class names of a checkpoint's outputs: those `given`, or else those in its configuration."""
    labels = pretrained.labels
    if len(labels) == 1:
        return ()
    if given and labels and len(given) != len(labels):
        raise UsageError(
            "bad_classes", f"--classes has {len(given)} names, and {pretrained.id} has {len(labels)} outputs."
        )
    if not given and labels and all(re.fullmatch(r"LABEL_\d+", name) for name in labels):
        raise UsageError(
            "unnamed_labels",
            f"{pretrained.id} calls its outputs only {', '.join(labels)}, and a guess could invert them. "
            "Name them in that order with --classes A,B,…",
        )
    return given or labels
