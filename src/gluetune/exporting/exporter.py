"""From a run to a checked folder."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch.onnx  # noqa: F401  It sets its logger's level when first imported.
import transformers
from transformers import PreTrainedTokenizerBase

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.inference import infer
from gluetune.core.model import Model
from gluetune.exporting.card import Card
from gluetune.exporting.checking import Check, compare, run_example
from gluetune.exporting.folder import ExportFolder, write_manifest
from gluetune.exporting.folding import fold_parts, weight_obstacles
from gluetune.exporting.formats import FORMATS, Format, check_fits, recipe_obstacles
from gluetune.exporting.provenance import guarantee_of
from gluetune.exporting.samples import Sample
from gluetune.exporting.stock import PROBLEM_TYPES, output_names, write_classifier
from gluetune.exporting.tokenizing import rigid_length, standalone_tokenizer
from gluetune.messages import log
from gluetune.readouts.options import HeadOptions
from gluetune.recipes.arguments import Runtime
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record
from gluetune.tasks.matching import Match
from gluetune.tasks.task import Example, Prediction
from gluetune.training.saved import load_run, pretrained_of, recipe_of


@dataclass
class Exporter:
    run: RunFolder
    record: Record
    runtime: Runtime
    format: Format
    quantize: str | None

    def __post_init__(self) -> None:
        """Refuses at once if the recipe rules out every format. Which ones fit, only the weights tell."""
        self._recipe = recipe_of(self.run, self.record)
        encoder_decoder = self._pretrained is not None and self._pretrained.config.is_encoder_decoder
        self._obstacles = recipe_obstacles(self._recipe, self.record.task, encoder_decoder=encoder_decoder)
        if self.format == "onnx" and "q8bert" in self._recipe.pieces.get("part", {}):
            self.quantize = "int8"
        if len(self._obstacles) == len(FORMATS):
            check_fits(self.format, self._obstacles, self._recipe.method)

    def export(self, out: ExportFolder, sample: Sample) -> Check:
        self._check_weights()
        task = self.record.task
        examples = list(map(Match(task, sample.task).example, sample.examples))
        card = Card(
            self.record,
            self._recipe,
            self._pretrained,
            self.format,
            self.quantize,
            self.runtime.trust_remote_code,
        )
        with out.drafting() as draft, _libraries_silenced():
            expected = self._predict_and_write(examples, draft)
            log.info("Checking it on %s rows of %s.", f"{len(examples):,}", sample.origin)
            found = run_example(card.example(draft), task, examples)
            check = compare(task, sample, expected, found, metric=self._recipe.metric, quantize=self.quantize)
            (draft / "README.md").write_text(card.text(check, sample), encoding="utf-8")
        return check

    def _check_weights(self) -> None:
        """On a model of its own, since only folding a part shows that it folds."""
        model, _ = load_run(self.run, self.record, self.runtime)
        unfolded = fold_parts(model, keeps_lora=True)
        obstacles = {**weight_obstacles(model), **self._obstacles, **unfolded}
        check_fits(self.format, obstacles, self._recipe.method)

    def _predict_and_write(self, examples: Sequence[Example], folder: Path) -> list[Prediction]:
        """The run predicts first, because writing takes its model apart."""
        model, _ = load_run(self.run, self.record, self.runtime)
        expected = infer(model, examples).predictions
        log.info("Writing the %s export.", self.format)
        self._write(model, folder)
        task = self.record.task
        described = {"labels": output_names(task), "problem_type": PROBLEM_TYPES[task.kind]}
        guarantee = guarantee_of(self.record)
        privacy = guarantee._asdict() if guarantee else None
        write_manifest(
            folder, {"export": self.format, "quantize": self.quantize, **described, "privacy": privacy}
        )
        return expected

    def _write(self, model: Model, folder: Path) -> None:
        """A format's libraries are an extra, so each is imported only when it is asked for."""
        fold_parts(model, keeps_lora=self.format == "peft")
        if self.format == "transformers":
            write_classifier(model, self._tokenizer(), folder)
        elif self.format == "peft":
            from gluetune.exporting.adapter import write_adapter

            assert self._pretrained is not None
            write_adapter(model, self._pretrained, self._tokenizer(), folder)
        else:
            self._write_onnx(model, folder)

    def _write_onnx(self, model: Model, folder: Path) -> None:
        from gluetune.exporting.graphs import write_graph
        from gluetune.exporting.integers import use_integers
        from gluetune.exporting.term_graph import term_graph
        from gluetune.exporting.tracing import ending_in_logits
        from gluetune.exporting.transformer_graph import transformer_graph, write_tokenizer
        from gluetune.exporting.word_graph import word_graph, write_word_tokenizer

        int8 = self.quantize == "int8"
        if self._recipe.model is None:
            graph = term_graph(model, int8=int8)
        elif self._pretrained is None:
            write_word_tokenizer(model, folder)
            graph = ending_in_logits(word_graph(model), model, int8=int8)
        else:
            write_tokenizer(tokenizer := self._tokenizer(), rigid_length(self._pretrained), folder)
            if already_integers := "q8bert" in model.parts:
                use_integers(model)
            graph = ending_in_logits(
                transformer_graph(model, tokenizer), model, int8=int8 and not already_integers
            )
        write_graph(model, graph, folder)

    @cached_property
    def _pretrained(self) -> Pretrained | None:
        return pretrained_of(self.record, self.runtime)

    def _tokenizer(self) -> PreTrainedTokenizerBase:
        assert self._pretrained is not None and self._recipe.max_length is not None
        separator = self._recipe.pieces["readout"].get("head", {}).get("separator", HeadOptions().separator)
        # XLNet's head reads the last position, whether or not that is padding.
        pads_left = getattr(self._pretrained.config, "summary_type", None) == "last"
        return standalone_tokenizer(
            self._pretrained.tokenizer, self._recipe.max_length, separator, pads_left=pads_left
        )


@contextmanager
def _libraries_silenced() -> Iterator[None]:
    """Tracing, quantizing and loading a new head all warn of what is expected. The check is what counts."""
    bars = transformers.logging.is_progress_bar_enabled()
    loggers = [
        logging.getLogger(name) for name in ("transformers", "torch.onnx", "onnxscript", "onnx_ir", "")
    ]
    levels = [logger.level for logger in loggers]
    transformers.logging.disable_progress_bar()
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        if bars:
            transformers.logging.enable_progress_bar()
