"""Choosing the pretrained model of a run that names none."""

from collections.abc import Sequence

from gluetune.analysis.language import is_english
from gluetune.backbones.pretrained import Pretrained
from gluetune.methods import compose, registry
from gluetune.recipes.arguments import TrainArguments
from gluetune.recipes.resolve import needs, traits
from gluetune.tasks.task import Example, Task
from gluetune.training.defaults import task_spec

_LANGUAGE_MODEL = "distilbert/distilroberta-base"
_MULTILINGUAL_LANGUAGE_MODEL = "FacebookAI/xlm-roberta-base"
_INFERENCE_MODEL = "facebook/bart-large-mnli"
#: By whether the text is English: sentence encoders, each with its relative cost per token.
SENTENCE_ENCODERS = {
    True: {"sentence-transformers/all-MiniLM-L6-v2": 1.0, "sentence-transformers/all-mpnet-base-v2": 7.5},
    False: {
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": 2.0,
        "sentence-transformers/paraphrase-multilingual-mpnet-base-v2": 7.5,
    },
}


def find_pretrained(args: TrainArguments, task: Task, examples: Sequence[Example]) -> Pretrained | None:
    """Return the model that was named, or else one that suits the method and the language of `examples`.

    A run that may not look at its rows gives no `examples`, and on a table gets a multilingual model.
    """
    named = registry.parse(args.method)
    if registry.small_model(args.model):
        return None
    specs = compose.completed(named, [task_spec([task])])
    names = {spec.name for spec in specs}
    if "own_backbone" in traits(named):
        return None
    if args.model:
        model = args.model
    elif "probe" in names:
        model = next(iter(SENTENCE_ENCODERS[_suits_english(task, examples)]))
    elif "nli" in needs(specs) or (compose.spelled(named) == "zero-shot" and task.columns):
        model = _INFERENCE_MODEL  # A table's class names are rarely the single words that a cloze needs.
    else:
        model = _LANGUAGE_MODEL if _suits_english(task, examples) else _MULTILINGUAL_LANGUAGE_MODEL
    return Pretrained.find(model, **args.permissions)


def _suits_english(task: Task, examples: Sequence[Example]) -> bool:
    return not task.columns or (bool(examples) and is_english(examples))
