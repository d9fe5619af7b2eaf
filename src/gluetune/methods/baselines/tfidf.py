"""The TF-IDF baseline: a linear layer on word and character n-gram features, in NumPy and SciPy."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from scipy import sparse

from gluetune.core.deciders import ClassDecider, Floats, decider_for
from gluetune.core.estimator import Layer, Standalone
from gluetune.data.dataset import Split
from gluetune.data.windows import windows
from gluetune.errors import UsageError
from gluetune.methods.baselines import ProbeOptions, TfidfOptions
from gluetune.methods.baselines.term_counts import Hashes, TermCounts, count_terms
from gluetune.progress import progress
from gluetune.recipes.recipe import Recipe
from gluetune.runs.folder import damaged
from gluetune.runs.record import Protocol
from gluetune.runs.weights import reading_weights, writing_weights
from gluetune.tasks.task import Example, Task
from gluetune.tasks.templates import render_text

_TERMS, _IDF = "backbone.terms", "backbone.idf"
_WEIGHT, _BIAS = "readout.layer.weight", "readout.layer.bias"
_TEMPERATURE, _SHIFT, _OFFSETS = (f"readout.answer.{name}" for name in ("temperature", "shift", "offsets"))


class Tfidf(Standalone):
    """Weighs each term by `(1 + ln count) · idf`. Words and character n-grams are normalised separately.

    Attributes:
        terms: The vocabulary, as sorted hashes.
        idf: Each term's inverse document frequency.
        layer: The linear layer on those features.
    """

    def __init__(self, options: TfidfOptions, task: Task) -> None:
        self.options, self.task, self.decider = options, task, decider_for(task)
        self.terms: Hashes = np.empty(0, np.int64)
        self.idf: Floats = np.empty(0, np.float32)
        outputs = len(task.classes) or 1
        self.layer = Layer(np.empty((outputs, 0), np.float32), np.zeros(outputs, np.float32))

    def fit(self, rows: Split, recipe: Recipe, protocol: Protocol) -> None:
        # Importing scikit-learn takes longer than a whole `predict`.
        from gluetune.methods.baselines.solving import fit_probe

        options = ProbeOptions(**recipe.options_of("probe"))
        fit_probe(self, self.task, options, rows, recipe.data_seed, recipe.metric, protocol)

    def fit_features(self, examples: Sequence[Example]) -> sparse.csr_array:
        """Keep the terms that occur in the most of `examples`, and return their features, `[E, terms]`."""
        groups = list(self._counts(examples, None))
        terms, places = np.unique(np.concatenate([group.terms for group in groups]), return_inverse=True)
        if not len(terms):
            raise UsageError("no_text", "The training rows have no text. Name its column with --text.")
        in_groups = [np.bincount(group.matrix.indices, minlength=len(group.terms)) for group in groups]
        frequencies = np.bincount(places, np.concatenate(in_groups))
        kept = np.sort(np.argsort(-frequencies, kind="stable")[: self.options.terms])
        self.terms = terms[kept]
        self.idf = (np.log((1 + len(examples)) / (1 + frequencies[kept])) + 1).astype(np.float32)
        features = sparse.vstack([self._features(group) for group in groups], format="csr")
        features.sort_indices()
        return features

    def set_layer(self, layer: Layer) -> None:
        # In any other order, SciPy would copy the whole weight for each product.
        self.layer = Layer(np.asfortranarray(layer.weight), layer.bias)

    def scores(self, examples: Sequence[Example], batch_size: int | None = None) -> tuple[Floats, int]:
        blocks, done = [], 0
        with progress("Predicting", len(examples)) as show_progress:
            for group in self._counts(examples, self.terms):
                blocks.append(self.layer(self._features(group)))
                done += len(blocks[-1])
                show_progress(done, "")
        return np.concatenate(blocks), 0

    def trained_values(self) -> int:
        return self.layer.weight.size + self.layer.bias.size

    def save(self, path: Path, recipe: Recipe) -> None:
        with writing_weights(path) as draft:
            save_file({name: np.asarray(values, order="C") for name, values in self._arrays().items()}, draft)

    def load(self, path: Path) -> None:
        with reading_weights(path):
            saved = load_file(path)
        shapes = {name: values.shape for name, values in self._arrays().items()}
        if lacking := shapes.keys() - saved.keys():
            raise damaged(path, f"it lacks {min(lacking)}")
        size = saved[_TERMS].size or 1
        shapes |= {_TERMS: (size,), _IDF: (size,), _WEIGHT: (len(self.layer.bias), size)}
        if wrong := [name for name in saved if saved[name].shape != shapes.get(name)]:
            raise damaged(path, f"it does not fit the model ({min(wrong)} has the wrong shape)")
        if not all(np.isfinite(values).all() for values in saved.values()):
            raise damaged(path, "some of its weights are not finite")
        self.terms, self.idf = saved[_TERMS], saved[_IDF]
        self.set_layer(Layer(saved[_WEIGHT], saved[_BIAS]))
        if isinstance(self.decider, ClassDecider):
            temperature, shift = float(saved[_TEMPERATURE]), float(saved[_SHIFT])
            self.decider = replace(
                self.decider, offsets=saved[_OFFSETS], temperature=temperature, shift=shift
            )

    def _arrays(self) -> dict[str, NDArray[Any]]:
        """Return all that a run saves, by name."""
        arrays: dict[str, NDArray[Any]] = {
            _TERMS: self.terms,
            _IDF: self.idf,
            _WEIGHT: self.layer.weight,
            _BIAS: self.layer.bias,
        }
        if isinstance(decider := self.decider, ClassDecider):
            calibration = {
                _TEMPERATURE: decider.temperature,
                _SHIFT: decider.shift,
                _OFFSETS: decider.offsets,
            }
            arrays |= {name: np.asarray(value, np.float32) for name, value in calibration.items()}
        return arrays

    def _counts(self, examples: Sequence[Example], needed: Hashes | None) -> Iterator[TermCounts]:
        for window in windows(examples):
            rows = [[render_text(template, example) for template in self.task.inputs] for example in window]
            yield from count_terms(rows, self.options.combining_marks, needed)

    def _features(self, group: TermCounts) -> sparse.csr_array:
        counts = group.over(self.terms)
        values = (1 + np.log(counts.data)) * self.idf[counts.indices]
        row = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
        half = 2 * row + (self.terms[counts.indices] & 1)
        counts.data = (values / np.sqrt(np.bincount(half, values**2))[half]).astype(np.float32)
        return counts
