"""The candidates of the automatic choice, from the cheapest up, each sized to the time that is left."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from gluetune.analysis.language import is_english
from gluetune.analysis.scoring import headline, selection_score
from gluetune.backbones.pretrained import Pretrained
from gluetune.core.calibration import calibrate, cross_fitted
from gluetune.core.deciders import Floats
from gluetune.core.estimator import Estimator, Layer
from gluetune.core.model import Model
from gluetune.core.network import Network
from gluetune.core.time_limit import TimeLimit
from gluetune.data.dataset import Split
from gluetune.errors import Interrupted, RunError, UsageError
from gluetune.messages import Notice, log
from gluetune.methods.baselines.solving import fit_head, held_out_folds
from gluetune.recipes.arguments import TrainArguments
from gluetune.recipes.recipe import Recipe
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Candidate
from gluetune.tasks.task import Example, Label, Prediction, Task
from gluetune.training import default_models, defaults
from gluetune.training.build import build_model
from gluetune.training.measuring import (
    PLANNED_SHARE,
    TIMED_STEPS,
    Pace,
    estimate_pace,
    mean_tokens,
    measure_pace,
    require_time,
    seconds_per_token,
)
from gluetune.training.standalone import build_standalone
from gluetune.training.state import TrainerState
from gluetune.training.strategies import SingleProcess
from gluetune.training.trainer import Trainer

# At first TF-IDF learns this many rows and characters for each second of the limit, or fewer past this many
# classes. If it wins on a sample, it is solved again on what fits in a share of the time left.
_TFIDF_ROWS, _TFIDF_CHARACTERS, _TFIDF_CLASSES = 100, 8000, 50
# A fast core turns no more characters than this into terms in a second, and a busy one several times fewer.
_FASTEST_TFIDF_CHARACTERS, _USUAL_TFIDF_SLOWNESS = 400_000, 3
_SECOND_TFIDF_SHARE, _WORTH_SOLVING_AGAIN = 0.6, 1.1
_SOLVING_SHARE = 0.15
# The shares of the remaining time that embedding may take: for the first encoder, and for a larger one.
_FIRST_PROBE_SHARE, _LARGER_PROBE_SHARE = 0.35, 0.5
# Training a row costs about this many times as much as embedding it, or more if that was in int8.
_TRAINING_COST, _TRAINING_COST_AFTER_INT8 = 4.0, 6.0
_EPOCHS_WORTH_A_LARGER_MODEL = 3
_FEWEST_STEPS = 20
# The last pass has each held-out row once, beside as many rows that were trained on, at a gentler rate.
_LAST_PASS_RATE = 0.5
_TIMED_TOKENS = 1024


@dataclass
class Trial:
    """One candidate model, with its predictions for the held-out rows."""

    estimator: Estimator
    recipe: Recipe
    pretrained: Pretrained | None
    state: TrainerState = field(default_factory=TrainerState)
    rows_solved: int = 0
    #: The held-out rows, of which the first fold is common to all trials, and what was predicted for them.
    held: Sequence[Example] = ()
    predictions: Sequence[Prediction] = ()
    cross_validated: bool = False
    #: Seconds to embed one row.
    pace: float = 0.0
    #: The head that never saw the first fold.
    first_layer: Layer | None = None
    log: bytes = b""

    @property
    def model(self) -> Model:
        """The torch model of a candidate that has an encoder."""
        assert isinstance(self.estimator, Network)
        return self.estimator.model


class AutomaticChoice:
    """Tries TF-IDF, then linear probes, then fine-tuning, for as long as the time limit allows."""

    def __init__(
        self,
        args: TrainArguments,
        task: Task,
        rows: Split,
        scored: int,
        device: torch.device,
        time_limit: TimeLimit,
    ):
        """Hold out the folds that will compare the candidates. Time is kept to predict `scored` more rows."""
        self.args, self.task, self.rows, self.scored, self.device = args, task, rows, scored, device
        deadline = time_limit.started + time_limit.seconds
        self.limit = deadline - time.monotonic()
        self.deadline = deadline - (1 - PLANNED_SHARE) * self.limit
        self.time_limit = time_limit
        self.has_one_candidate = task.kind in ("choice", "entity")  # No baseline can compare choices.
        self.folds = [] if self.has_one_candidate and scored else held_out_folds(task, rows, args.data_seed)
        self.first_fold = [rows.examples[row] for fold in self.folds[:1] for row in fold]
        self.rest = _without(task, rows, self.first_fold, args.data_seed)
        self.trials: list[tuple[Trial, Candidate]] = []
        self.notices: list[Notice] = []

    def run(self) -> Trial:
        """Try the candidates, and return the winner once it has learned the held-out rows too."""
        english = is_english(self.rows.examples)
        if not english:
            log.info("The text does not look English, so the models will be multilingual.")
        if not self.folds and not self.has_one_candidate:
            self._note("unjudged", "Too few rows or groups could be held out, so the choice is only a guess.")
        encoders = default_models.encoders_for(self.task, english=english)
        if self.has_one_candidate:
            winner = self._new_trial("full", next(iter(encoders)))
            # One real step may take minutes, so a hopeless limit is refused on a cheap estimate first.
            self._require_steps(winner, estimate_pace(winner.model, winner.recipe, self.rest), TIMED_STEPS)
            self._fine_tune(winner, required=True)
            self._learn_held_rows(winner)
        else:
            winner = self._best_of_all(encoders)
        for trial, candidate in self.trials:
            candidate.chosen = trial is winner
        if (learned := max(winner.rows_solved, winner.state.rows)) < len(self.rows):
            self._note(
                "sampled",
                f"In the time allowed, the model learned {learned:,} of the {len(self.rows):,} rows.",
            )
        return winner

    def _best_of_all(self, encoders: dict[str, float]) -> Trial:
        """Try every kind of candidate from the cheapest up, and return the best."""
        characters = np.mean([sum(map(len, example.fields.values())) for example in self.rest[:1000]])
        seconds_per_row = float(characters) / _FASTEST_TFIDF_CHARACTERS
        self.time_limit.require(
            seconds_per_row * (2 * len(self.first_fold) + self.scored),
            "Even the quickest model",
            enough=_USUAL_TFIDF_SLOWNESS * seconds_per_row * (len(self.rows) + self.scored),
            remedy="fewer or shorter rows",
        )
        rows_per_second = min(_TFIDF_ROWS, _TFIDF_CHARACTERS / (characters + 1))
        tfidf = self._try_tfidf(
            self.limit * rows_per_second / max(1, len(self.task.classes) / _TFIDF_CLASSES)
        )
        probes = self._try_probes(encoders)
        best = max([*reversed(probes), tfidf], key=self._score)
        tuned = self._fine_tune_from(probes, reserve=best.pace * self.scored)
        shared = len(self.first_fold)
        if tuned and self._score(tuned, shared) > self._score(best, shared):
            return self._learn_held_rows(tuned)
        more_rows = tfidf.rows_solved * _SECOND_TFIDF_SHARE * self._left / tfidf.state.train_seconds
        if best is tfidf and min(more_rows, len(self.rows)) > _WORTH_SOLVING_AGAIN * tfidf.rows_solved:
            return self._try_tfidf(more_rows)
        return best

    @property
    def _left(self) -> float:
        return self.deadline - time.monotonic()

    def _note(self, code: str, message: str) -> None:
        self.notices.append(Notice(code, message))

    def _try_tfidf(self, most_rows: float) -> Trial:
        return self._solve(self._new_trial("tfidf", None), most_rows, time.monotonic())

    def _try_probes(self, encoders: dict[str, float]) -> list[Trial]:
        """Fit a linear head on each sentence encoder that there is time for, from the smallest up."""
        probes: list[Trial] = []
        pace_per_cost = 0.0
        for name, cost in encoders.items():
            began = time.monotonic()
            if self._left <= 0:
                self._note("skipped_candidate", f"There was no time left to try {name}.")
                break
            if (
                probes
                and pace_per_cost * cost * (len(self.rows) + self.scored) > _LARGER_PROBE_SHARE * self._left
            ):
                break
            try:
                trial = self._new_trial("probe", name)
            except UsageError as error:
                if error.code not in ("hub_unreachable", "unknown_model"):
                    raise
                self._note("skipped_candidate", f"{name} could not be fetched, so it was not tried.")
                break
            trial.pace = self._pace(trial)
            pace_per_cost = trial.pace / cost
            most = math.inf if probes else _FIRST_PROBE_SHARE * self._left / trial.pace
            fewest = min(len(self.rows), 2 * len(self.first_fold))
            if most < fewest or trial.pace * self.scored > self._left / 2:
                self._note("skipped_candidate", f"{name} was too slow to try within --time-limit.")
                break
            probes.append(self._solve(trial, most, began))
        return probes

    def _fine_tune_from(self, probes: Sequence[Trial], reserve: float) -> Trial | None:
        """Fine-tune the largest encoder that there is time to train properly, from its solved head.

        Where not even one pass over the rows fits, `quick` gets through more of them.
        """
        if not probes or not self.folds:
            return None
        rows_trained = _EPOCHS_WORTH_A_LARGER_MODEL * len(self.rest) + 2 * len(self.first_fold)
        affordable = [each for each in probes if self._seconds_to_tune(each, rows_trained) < self._left]
        probe = max(affordable or probes[:1], key=self._score)
        assert probe.first_layer is not None
        one_pass = self._seconds_to_tune(probe, len(self.rest))
        trial = self._new_trial("full+probe" if one_pass < self._left else "quick", probe.recipe.model)
        if not trial.recipe.steps:
            return None
        trial.rows_solved = probe.rows_solved
        trial.estimator.set_layer(probe.first_layer)
        return self._fine_tune(trial, reserve=reserve)

    def _seconds_to_tune(self, probe: Trial, rows: int) -> float:
        """Return about how long it takes to fine-tune all of a probe's encoder on `rows`, and to score it."""
        cost = _TRAINING_COST_AFTER_INT8 if probe.recipe.precision == "int8" else _TRAINING_COST
        return probe.pace * (cost * rows + self.scored)

    def _new_trial(self, method: str, model: str | None) -> Trial:
        """Build an untrained candidate."""
        pretrained = Pretrained.find(model, **self.args.permissions) if model else None
        unused = {"head"} if model is None else {"tfidf"}
        unused |= {"adamw"} if method in ("tfidf", "probe") else set()
        options = {name: each for name, each in self.args.options.items() if name not in unused}
        args = self.args.replace(method=method, options=options, select_on="none")
        if args.precision == "int8" and method not in ("probe", "quick"):  # The rest have no frozen layers.
            args = args.replace(precision="fp32")
        recipe = defaults.make_recipe(args, self.task, len(self.rest), pretrained, self.device)
        if pretrained is None:
            return Trial(build_standalone(recipe, self.task), recipe, None)
        return Trial(Network(build_model(recipe, [self.task], pretrained, self.device)), recipe, pretrained)

    def _pace(self, trial: Trial) -> float:
        """Return the seconds that it takes to embed one row."""
        return seconds_per_token(trial.model, self.rest, _TIMED_TOKENS) * mean_tokens(trial.model, self.rest)

    def _solve(self, trial: Trial, most_rows: float, began: float) -> Trial:
        """Fit a candidate's linear head on up to `most_rows` rows, and score it on the held-out folds."""
        examples, folds = self.rows.examples, self.folds
        if most_rows < len(examples) or self.task.has_phrases:
            size = len(self.first_fold)
            examples = [
                *self.first_fold,
                *self.rest[: max(size, int(min(most_rows, len(examples))) - size, 1)],
            ]
            folds = [np.arange(size)] if size else []
        held_out = fit_head(
            trial.estimator, self.task, examples, folds, self.args.metric, _SOLVING_SHARE * self._left
        )
        trial.rows_solved, trial.state.train_seconds = len(examples), time.monotonic() - began
        if held_out:
            trial.held, trial.first_layer = held_out.examples, held_out.first_layer
            trial.cross_validated = len(trial.held) > len(self.first_fold)
        return self._record(trial, held_out.scores if held_out else None, began)

    def _fine_tune(self, trial: Trial, *, reserve: float = 0.0, required: bool = False) -> Trial | None:
        """Fine-tune a candidate for the steps that fit, and score it on the first fold.

        Returns None if there is no time or training fails, unless the candidate is `required`. `reserve` is
        the seconds to keep for another candidate's final predictions.
        """
        began, model, recipe, held = time.monotonic(), trial.model, trial.recipe, self.first_fold
        trial.pace = self._pace(trial)
        least_step = estimate_pace(model, recipe, self.rest).seconds_per_step
        if (
            not required and least_step * min(_FEWEST_STEPS, recipe.steps) > self._left
        ):  # Spare the timed steps.
            log.info("There is no time left to fine-tune.")
            return None
        pace = measure_pace(model, recipe, self.rest, self._left)
        if required:
            self._require_steps(trial, pace)
        per_step = pace.seconds_per_step
        afterwards = per_step * self._last_pass_steps(recipe) + trial.pace * self.scored
        spare = self._left - trial.pace * len(held) - max(afterwards, reserve)
        if spare < per_step * min(_FEWEST_STEPS, recipe.steps) and not required:
            log.info("There is no time left to fine-tune.")
            return None
        recipe = recipe.replace(steps=max(1, min(recipe.steps, int(spare / per_step))))
        try:
            self._train(trial, recipe, self.rest, spare)
            scores = trial.estimator.scores(held)[0] if held else None
        except RunError as error:
            if required:
                raise
            self._note("skipped_candidate", f"Fine-tuning {recipe.model} failed: {error}")
            return None
        trial.recipe, trial.held = recipe.replace(steps=trial.state.step), held
        if scores is not None:
            trial.estimator.decider = calibrate(trial.estimator.decider, scores, held, recipe.metric)
        return self._record(trial, scores, began)

    def _require_steps(self, trial: Trial, pace: Pace, further_steps: int = 0) -> None:
        """Refuse a limit in which the only candidate would get too few steps to learn anything."""
        tokens_scored = mean_tokens(trial.model, self.rest) * (self.scored + len(self.first_fold))
        steps = min(_FEWEST_STEPS, trial.recipe.steps) + further_steps
        require_time(self.time_limit, pace, tokens_scored, steps)

    def _last_pass_steps(self, recipe: Recipe) -> int:
        return math.ceil(2 * len(self.first_fold) / recipe.batch_size)

    def _learn_held_rows(self, trial: Trial) -> Trial:
        """Train the winner briefly on the held-out rows, so that no labelled row is wasted."""
        if steps := self._last_pass_steps(trial.recipe):
            recipe = trial.recipe.replace(steps=steps, lr=trial.recipe.lr * _LAST_PASS_RATE)
            grace = (1 - PLANNED_SHARE) * self.limit
            examples = [*self.first_fold, *self.rest[: len(self.first_fold)]]
            self._train(trial, recipe, examples, self._left + grace - trial.pace * self.scored)
        return trial

    def _train(self, trial: Trial, recipe: Recipe, examples: Sequence[Example], seconds: float) -> None:
        """Train a candidate for up to `seconds`. Only its first training is logged, as its learning curve."""
        log.info(f"Fine-tuning {recipe.model}: {recipe.steps:,} steps on {len(examples):,} rows.")
        with TemporaryDirectory(prefix="gluetune-") as scratch:
            folder = RunFolder(Path(scratch))
            never = recipe.steps + 1
            strategy = SingleProcess(trial.model, recipe, examples)
            trainer = Trainer(
                trial.model, recipe, strategy, folder, lambda: 0.0, time.monotonic(), never, seconds
            )
            try:
                trainer.run()
            except Interrupted as stop:
                raise Interrupted(
                    "Stopped. The automatic choice starts again if repeated.", stop.signal_number
                ) from None
            trial.log = trial.log or folder.log.read_bytes()
        done, total = trainer.state, trial.state
        total.step, total.rows = total.step or done.step, total.rows + done.rows
        total.train_seconds += done.train_seconds
        total.cut |= done.cut

    def _record(self, trial: Trial, scores: Floats | None, began: float) -> Trial:
        """Score a trained candidate, log it, and add it to the trials."""
        if scores is not None:
            trial.predictions = cross_fitted(trial.estimator.decider, scores, trial.held, self.args.metric)
        shared = len(self.first_fold)
        candidate = Candidate(
            method=trial.recipe.method,
            model=trial.recipe.model,
            score=headline(self.task, _scored(trial, shared), self.args.metric) if trial.held else None,
            n=shared,
            cross_validated=headline(self.task, _scored(trial), self.args.metric)
            if trial.cross_validated
            else None,
            seconds=time.monotonic() - began,
        )
        self.trials.append((trial, candidate))
        score = (
            "unscored" if candidate.score is None else f"{candidate.score:.2f} on {shared:,} held-out rows"
        )
        name = " on ".join(filter(None, [candidate.method, candidate.model]))
        log.info(f"{name}: {score}, in {candidate.seconds:.0f} s.")
        return trial

    def _score(self, trial: Trial, rows: int | None = None) -> float:
        """Return a candidate's score on the first `rows` held-out rows, or on all that are shared."""
        if rows is None and not all(other.cross_validated for other, _ in self.trials):
            rows = len(self.first_fold)
        return selection_score(self.task, _scored(trial, rows), self.args.metric) if trial.held else 0.0


def _scored(trial: Trial, rows: int | None = None) -> list[tuple[Split, list[Label]]]:
    held = trial.held[:rows]
    return [(Split("held", held, len(held)), [each.prediction for each in trial.predictions[:rows]])]


def _without(task: Task, rows: Split, held: Sequence[Example], seed: int) -> list[Example]:
    """Return the rows that are not `held`, shuffled, so that any prefix is a fair sample."""
    excluded = set(map(id, held))
    rest = [example for example in rows.examples if id(example) not in excluded]
    if task.has_phrases:
        sentences = "\n".join(text for example in held for text in example.fields.values())
        rest = [
            example
            for example in rest
            if not any(text.strip() in sentences for text in example.fields.values())
        ]
    return [rest[row] for row in np.random.default_rng(seed).permutation(len(rest))]
