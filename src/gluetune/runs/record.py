"""The schema of `run.json`, the record of a run. The field names are stored keys."""

import platform
from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel

from gluetune.messages import Notice
from gluetune.tasks.task import Example, Prompt, Task

FORMAT = 2
#: How a validation split is cut from one table. Version 1 draws it class by class, and version 2 by a hash.
SPLIT_VERSION = 2

Json = dict[str, Any]


class Score(BaseModel):
    """A task's main metric with its 95% confidence interval, and its other metrics. None is undefined."""

    n: int
    metric: str | None
    score: float | None
    interval: tuple[float, float] | None
    metrics: dict[str, float | None]
    #: Fewer rows than the whole split, so not comparable with published scores.
    partial: bool = False
    #: The main metric of the majority baseline, which always predicts the commonest label.
    majority: float | None = None
    #: Scores of slices, by column and then by value: a diagnostic's categories, or `--by`.
    by: dict[str, dict[str, "Score"]] = {}


class Result(Score):
    """The score over all the scored splits together, and the score of each split."""

    split: str | None
    splits: dict[str, Score]


class Rows(BaseModel):
    """The size and fingerprint of a split as it was read, before leaked rows were left out of the score."""

    n: int
    full_size: int
    fingerprint: str


class PinnedModel(BaseModel):
    """The exact pretrained model that a run was fine-tuned from, so that a changed one is noticed."""

    id: str
    revision: str | None = None
    #: By file name, the hashes of its configuration and tokenizer and, for a hub model, of its weights.
    files: dict[str, str] = {}


class Prompting(BaseModel):
    """How a task was put to a language model."""

    prompt: Prompt
    #: Whether the prompt was a user's message, inside the model's chat template or sent to an API.
    chat: bool
    answer_by: Literal["likelihood", "generation"] = "likelihood"
    #: How many solved rows went before each row.
    shots: int = 0
    max_new_tokens: int | None = None


class LanguageModelRecord(BaseModel):
    """What `evaluate` keeps besides the prompt, so that its run can ask the same model about other rows."""

    demonstrations: list[Example] = []
    #: The API's address. It is only compared with the one that the user gives, and is never called.
    base_url: str | None = None


class Usage(BaseModel):
    """The requests that an API answered, and the tokens that it counted for them."""

    requests: int = 0
    #: The prompts that needed no request, because their replies were in the cache.
    cached: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Protocol(BaseModel):
    """How a run was trained and evaluated, which decides whether its score can be compared with another."""

    split: str | None = None
    complete: bool = True
    trained_rows: int = 0
    available_rows: int = 0
    #: How many of the available rows were held out, to be scored or to choose a checkpoint or a threshold.
    held_out_rows: int = 0
    #: Each run that this one started from, oldest first, as `method on task`.
    warm_starts: list[str] = []
    #: Each starting checkpoint that had already learned natural language inference from labelled pairs.
    inference_models: list[str] = []
    #: Each task or run that a staged method learned from first.
    sources: list[str] = []
    #: Each model that this one was distilled from.
    teachers: list[str] = []
    #: The model that made the training labels, if the rows had none.
    labelled_by: str | None = None
    prompting: Prompting | None = None
    #: How many runs are averaged, in an ensemble.
    members: int | None = None
    #: The other tasks that were learned in the same run.
    joint_with: list[str] = []
    #: How many clients held the training rows, if they were federated.
    clients: int | None = None
    #: `half`: one half of the validation split chose the checkpoint, and the other half is scored.
    selected_on: Literal["none", "holdout", "half", "validation"] = "none"
    selected_step: int | None = None
    #: The step after which `--early-stopping` ended the training, if it did.
    stopped_step: int | None = None
    #: `direct`: the saved model made the scored predictions. Otherwise they come from models that had not
    #: yet seen those rows, and the saved one went on to learn from them.
    estimate: Literal["direct", "holdout", "cross-validation"] = "direct"
    #: The rows that set the confidences' temperature.
    calibrated_on: Literal["none", "holdout", "cross-validation", "validation"] = "none"


class Candidate(BaseModel):
    """One method and model that the automatic choice tried, and how it scored."""

    method: str
    model: str | None
    #: The weight of TF-IDF, if the model is blended with it.
    tfidf_share: float = 0.0
    #: The main metric on `n` held-out rows, which are the same for every candidate that was not `raced`.
    score: float | None
    n: int
    #: The loss on those rows, by which the choice goes.
    loss: float | None = None
    #: It was only cross-validated on a sample, to rank the encoders.
    raced: bool = False
    #: On small data, a baseline's score over all the folds.
    cross_validated: float | None = None
    seconds: float
    chosen: bool = False

    @property
    def name(self) -> str:
        """Its method, in words that tell it from the other candidates of that method."""
        if self.tfidf_share:
            return f"{self.method} with {self.tfidf_share:.0%} tfidf"
        return f"{self.method} of a sample" if self.raced else self.method


class Answering(BaseModel):
    """What a confidence threshold did on some labelled rows, in percent."""

    n: int
    answered: float
    #: The accuracy of those answers, or None if there were none.
    accuracy: float | None


class HandOff(BaseModel):
    """The confidence below which a model gives no answer, as `--target-accuracy` chose it."""

    target_accuracy: float
    #: Whether any threshold was shown to reach the target. If none was, `min_confidence` is above 1.
    reached: bool
    min_confidence: float
    #: On the rows that tested the threshold, and on the scored rows, which had no part in it.
    held_out: Answering
    scored: Answering | None = None


class Cost(BaseModel):
    """The time, memory and number of trained parameters that a run took."""

    seconds: float
    train_seconds: float = 0.0
    rows_per_second: float | None = None
    peak_memory_mb: float
    trained_values: int = 0
    #: Other runs of its study were on its device, so the times are longer than it would take alone.
    shared_device: bool = False


class Privacy(BaseModel):
    """The (ε, δ) guarantee of a run with differential privacy. In a federation it is the worst client's."""

    epsilon: float
    delta: float
    noise_multiplier: float
    sample_rate: float
    steps: int
    #: Over every run that this machine's ledgers know, this one included, for the row that has spent most.
    total_epsilon: float
    accountant: Literal["prv", "rdp"] = "prv"
    #: The ε of this run together with the private runs that it learned from, if there are any.
    model_epsilon: float | None = None


class Provenance(BaseModel):
    """The tasks that a run's weights have learned from, including those of the runs that it started from."""

    #: The tasks that were learned without noise, and whose rows' hashes the run keeps.
    hashed_tasks: list[str] = []
    #: The tasks that were learned without noise, and whose rows' hashes it lacks.
    unhashed_tasks: list[str] = []
    #: The tasks that were learned with noise, whose rows nothing may be able to recognise.
    private_tasks: list[str] = []
    #: The noise multiplier, sampling rate and steps of each private run.
    private_runs: list[tuple[float, float, int]] = []


class Client(BaseModel):
    """One client of a federated run: its size, its traffic and the privacy that it spent."""

    name: str
    rows: int
    #: The rounds in which it was asked to train, and those in which its upload was left out.
    rounds: int = 0
    failures: int = 0
    bytes_sent: int = 0
    epsilon: float | None = None


class Federation(BaseModel):
    """The rounds, traffic and clients of a federated run."""

    rounds: int = 0
    #: The size of the tensors, without any overhead, that all the clients sent and received.
    bytes_sent: int = 0
    bytes_received: int = 0
    clients: list[Client]


class TaskRecord(BaseModel):
    """The part of a run's record that is about one task: its data, protocol and scores."""

    task: Task
    #: Where the rows came from, unless they were in memory or private. Nothing relies on its being there.
    source: str | None = None
    #: The files of the review sheets that corrected those rows. The fingerprints cover what they said.
    corrections: list[str] = []
    data: dict[str, Rows] = {}
    protocol: Protocol = Protocol()
    result: Result | None = None
    handoff: HandOff | None = None
    #: How many rows were left out of the score, because the model had learned them.
    leak: int = 0
    #: How many of a language model's replies held no answer, and counted as wrong.
    unparsed: int = 0
    warnings: list[Notice] = []


class Record(TaskRecord):
    """Everything that `run.json` holds. The fields from `TaskRecord` are about the run's first task."""

    format: int = FORMAT
    command: Literal["train", "evaluate", "score", "ensemble"]
    status: Literal["running", "finished", "failed"]
    further_tasks: list[TaskRecord] = []
    #: The options as given, which `--resume` must be given again.
    request: Json = {}
    #: The options with every default and measurement filled in.
    recipe: Json = {}
    backbone: PinnedModel | None = None
    language_model: LanguageModelRecord | None = None
    usage: Usage | None = None
    #: A record of format 1 has neither of these.
    provenance: Provenance | None = None
    split_version: int = 1
    #: By method, a hash of the plug-in code that defined it.
    plugin_hashes: dict[str, str] = {}
    #: A random value, with which this machine's privacy ledger can tell whether rows are this run's.
    ledger_salt: str | None = None
    #: The name that a study or `score --arm` gave.
    arm: str | None = None
    candidates: list[Candidate] = []
    cost: Cost | None = None
    privacy: Privacy | None = None
    federation: Federation | None = None
    #: What the methods measured in training, such as the weight of each source.
    findings: Json = {}
    error: Notice | None = None
    versions: dict[str, str] = {}
    hardware: Json = {}

    @property
    def is_private(self) -> bool:
        """Whether the run trained a model with differential privacy, or scored such a model."""
        return bool(self.privacy or self.recipe.get("privacy"))

    @property
    def learned(self) -> list[TaskRecord]:
        """The records of all the run's tasks, starting with the first."""
        return [self, *self.further_tasks]


def versions() -> dict[str, str]:
    """Return the installed versions of Python and of the packages that decide a run's results."""
    packages = ("gluetune", "torch", "transformers", "tokenizers", "numpy")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}
