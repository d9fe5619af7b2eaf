"""The verbaliser of EFL and DualCL: the word that stands for each class."""

from collections.abc import Sequence

from gluetune.errors import UsageError
from gluetune.readouts.prompted import fixed_answers
from gluetune.tasks.task import Task


def label_words(task: Task, given: Sequence[str] | None, option: str) -> list[str]:
    """Return one word for each of the task's classes, in their order.

    Args:
        task: Unless words are given, those of its cloze prompt are used, or else its class names.
        given: The words that the user chose, if any.
        option: The option that sets them, which a refusal names.
    """
    if given is None:
        cloze = task.prompts.get("masked") if len(task.fields) == 1 else None
        words = fixed_answers(cloze) if cloze else task.classes
        return [word.strip().replace("_", " ") for word in words]
    if len(given) != len(task.classes):
        raise UsageError("bad_words", f"{option} needs one word for each of: {', '.join(task.classes)}.")
    return list(given)
