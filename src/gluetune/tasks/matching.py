"""Lets a model that learned one task predict another. Labels are matched by name, never by position."""

import re
from collections import defaultdict
from dataclasses import replace

from gluetune.errors import UsageError
from gluetune.tasks.task import Example, Prediction, Task

# A three-way inference model can answer a two-way task, as SuperGLUE's diagnostics expect.
_COARSER = {"neutral": "notentailment", "contradiction": "notentailment"}


def normalise_name(name: str) -> str:
    """Drop a name's letter case and separators, so that `RoBERTa-Large` equals `Roberta Large`."""
    return re.sub(r"[\s_-]", "", name.casefold())


class TaskMapping:
    """Translates examples and predictions between the task that a model learned and another task."""

    def __init__(self, learned: Task, asked: Task) -> None:
        """Pair up the two tasks' fields and classes, and refuse tasks that do not correspond."""
        if (learned.kind, len(learned.fields)) != (asked.kind, len(asked.fields)):
            raise UsageError(
                "wrong_task",
                f"The model reads {', '.join(learned.fields)} and answers with kind {learned.kind}, "
                f"but {asked.name} has {', '.join(asked.fields)} and kind {asked.kind}. "
                "Use a model that was trained for it.",
            )
        same_names = set(learned.fields) == set(asked.fields)
        self._fields = None if same_names else list(zip(learned.fields, asked.fields, strict=True))
        self._classes = None if learned.classes == asked.classes else _pair_classes(learned, asked)
        self._asked = asked

    def example(self, example: Example) -> Example:
        """Return an example of the asked task under the field names that the model learned."""
        if self._fields is None:
            return example
        return replace(example, fields={ours: example.fields[theirs] for ours, theirs in self._fields})

    def prediction(self, answer: Prediction) -> Prediction:
        """Return a prediction in the asked task's classes, adding the probabilities of any that merge."""
        if self._classes is None:
            return answer
        if answer.probabilities is None:
            label = answer.prediction
            return Prediction(self._classes[label]) if isinstance(label, str) else answer
        summed: dict[str, float] = defaultdict(float)
        for name, probability in answer.probabilities.items():
            summed[self._classes[name]] += probability
        probabilities = {name: summed[name] for name in self._asked.classes}
        best = max(probabilities, key=probabilities.__getitem__)
        return Prediction(best, probabilities[best], probabilities)


def _pair_classes(learned: Task, asked: Task) -> dict[str, str]:
    """Map each learned class to the asked class of the same name, and refuse if any is left over."""
    named = {normalise_name(name): name for name in asked.classes}
    keys = {name: normalise_name(name) for name in learned.classes}
    found = {name: named.get(key) or named.get(_COARSER.get(key, "")) for name, key in keys.items()}
    if set(found.values()) != set(asked.classes):
        raise UsageError(
            "wrong_labels",
            f"The model answers {', '.join(learned.classes)}, and {asked.name} has "
            f"{', '.join(asked.classes)}. If a checkpoint has other names for the same classes, "
            "give the task's names in the checkpoint's order with --classes.",
        )
    return {name: match for name, match in found.items() if match}
