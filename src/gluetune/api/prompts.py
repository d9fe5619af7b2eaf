"""The public function `prompts`."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel

from gluetune.api.outputs import Outcome
from gluetune.api.signatures import takes
from gluetune.data import sampling
from gluetune.data.sources import open_dataset
from gluetune.errors import UsageError
from gluetune.pipeline.evaluate import EvaluateArguments
from gluetune.pipeline.language_models.wording import draw_demonstrations
from gluetune.pipeline.opening import open_model
from gluetune.pipeline.predictor import Predictor
from gluetune.recipes.arguments import PathLike, parse
from gluetune.recipes.options import ApiOptions, PromptOptions, RuntimeOptions
from gluetune.runs.record import Prompting
from gluetune.tasks.instructions import candidates
from gluetune.tasks.task import Example

_USUAL_ROWS = 3


class PromptRow(BaseModel):
    """What a model gets for one row."""

    id: str
    #: The text of the tokens, including the special ones. For an API, the messages one after the other.
    prompt: str
    #: The answers that are compared, or that a reply is searched for.
    answers: list[str] = []
    #: The messages of an API's request.
    messages: list[dict[str, str]] | None = None


class Prompts(Outcome):
    """The result of `prompts`."""

    task: str
    prompting: Prompting | None
    rows: list[PromptRow]


@takes(PromptOptions, ApiOptions, RuntimeOptions)
def prompts(
    model: PathLike,
    task: Any,
    *,
    limit: int = _USUAL_ROWS,
    split: str | None = None,
    as_task: str | None = None,
    shots: int = 0,
    seed: int = 0,
    data_seed: int = 0,
    data_dir: PathLike | None = None,
    **keywords: Any,
) -> Prompts:
    """Show exactly what a model gets for a task's rows. A language model is neither loaded nor called.

    The arguments are those of `evaluate`, and `limit` draws the same sample as it does there.
    """
    given = {"limit": limit, "split": split, "as_task": as_task, "shots": shots, "seed": seed}
    args, table = parse(EvaluateArguments, keywords | given | {"data_seed": data_seed, "data_dir": data_dir})
    source = open_model(model, args, table, task, args.as_task)
    try:
        dataset = open_dataset(
            task, data_dir=args.data_dir, like=source.table_task, allow_unknown=True, **table
        )
    except UsageError as error:
        if error.code != "missing_label" or not (source.table_task or table.get("classes")):
            raise
        dataset = open_dataset(task, like=source.table_task, labels=False, **table)
    if source.for_task:
        source = source.for_task(dataset.task, draw_demonstrations(dataset, args.shots, args.seed))
    rows = sampling.limit(dataset.splits(args.split)[0], limit, args.data_seed, whole_groups=True).examples
    shown = _shown(source.predictor(dataset.task), rows[:limit])
    return Prompts(task=dataset.task.name, prompting=source.protocol.prompting, rows=list(shown))


def _shown(predictor: Predictor, examples: Sequence[Example]) -> Iterator[PromptRow]:
    from gluetune.core.network import Network
    from gluetune.readouts.base import TransformerReadout
    from gluetune.readouts.prompted import Prompted

    examples, prompted = list(map(predictor.match.example, examples)), predictor.prompted
    if prompted and prompted.pretrained is None:
        for example in examples:
            chat = prompted.chat(example)
            text = "\n\n".join(f"{message['role']}: {message['content']}" for message in chat)
            answers = candidates(prompted.prompting.prompt, example)
            yield PromptRow(id=example.id, prompt=text, answers=answers, messages=chat)
        return
    readout: object = prompted.readout() if prompted else None
    if predictor.models and isinstance(network := predictor.models[0], Network):
        readout = network.model.readout
    if not isinstance(readout, TransformerReadout):
        raise UsageError("no_prompt", "This model is no transformer, so it reads the text as it is.")
    for row in readout.encode(examples):
        if isinstance(readout, Prompted):
            text, answers = readout.decode(readout.prompt_ids(row)), candidates(readout.prompt, row.example)
        else:
            text, answers = "\n".join(readout.decode(sequence.ids) for sequence in row.source), []
        yield PromptRow(id=row.example.id, prompt=text, answers=answers)
