"""Which rows a model has seen, as short hashes that a run keeps and passes on to the runs that start from it.

They keep training rows out of scores, and a private run from starting on a model that knows its rows.
Anyone could test a guess at a text against them, so private runs and exports never hold any.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from gluetune.data.duplicates import Hashes, lines_of, passage_hash, row_hashes, text_hashes
from gluetune.runs.folder import RunFolder, damaged
from gluetune.runs.record import Provenance
from gluetune.runs.weights import writing_weights
from gluetune.tasks.task import Example, Task

_FEWEST_TELLING_BYTES = 24


def _no_hashes() -> Hashes:
    return np.zeros(0, np.uint64)


def _merged(parts: Sequence[Hashes]) -> Hashes:
    """Return sorted hashes as one sorted array. A corpus has many, so a lone array is not copied."""
    filled = list(filter(len, parts))
    return filled[0] if len(filled) == 1 else np.unique(np.concatenate(parts))


@dataclass(frozen=True)
class SeenRows:
    """The hashes of the rows that a model has seen, and the names of the tasks that they came from."""

    #: The texts and labelled templates of the rows whose labels were learned.
    learned: Hashes = field(default_factory=_no_hashes)
    #: The texts of other rows that shaped the model, such as those that set its confidences.
    read: Hashes = field(default_factory=_no_hashes)
    provenance: Provenance = field(default_factory=Provenance)
    #: The sorted `passage_hash` of each text and line that the model was pretrained on.
    pretrained: Hashes = field(default_factory=_no_hashes)

    @classmethod
    def of(cls, task: Task, learned: Sequence[Example], read: Sequence[Example] = ()) -> Self:
        """Hash a task's rows: `learned` are those trained on, and `read` those used in any other way."""
        if task.columns:
            hashes = row_hashes(learned)
            keys = np.union1d(hashes.text, hashes.labelled_template)
        else:
            keys = np.unique(text_hashes(learned))
        return cls(keys, np.unique(text_hashes(read)), Provenance(hashed_tasks=[task.name]))

    @classmethod
    def union(cls, parts: Iterable["SeenRows"]) -> Self:
        """Combine what several runs have seen, for a model that is made from all of them."""
        records = [SeenRows(), *parts]
        provenances = [seen.provenance for seen in records]
        return cls(
            np.unique(np.concatenate([seen.learned for seen in records])),
            np.unique(np.concatenate([seen.read for seen in records])),
            Provenance(
                hashed_tasks=sorted({name for source in provenances for name in source.hashed_tasks}),
                unhashed_tasks=sorted({name for source in provenances for name in source.unhashed_tasks}),
                private_tasks=sorted({name for source in provenances for name in source.private_tasks}),
                private_runs=list(chain.from_iterable(source.private_runs for source in provenances)),
            ),
            _merged([seen.pretrained for seen in records]),
        )

    def without_hashes(self) -> "SeenRows":
        """Return a copy with only the tasks' names, which is all that a private run or an export may keep."""
        names = sorted({*self.provenance.hashed_tasks, *self.provenance.unhashed_tasks})
        return SeenRows(
            provenance=self.provenance.model_copy(update={"hashed_tasks": [], "unhashed_tasks": names})
        )

    def has_learned(self, examples: Sequence[Example]) -> NDArray[np.bool_]:
        """Return for each row whether it, a copy, or a near-copy with its label was learned."""
        pretrained = self.was_pretrained_on(examples)
        if not len(self.learned):
            return pretrained
        hashes = row_hashes(examples)
        return (
            pretrained | np.isin(hashes.text, self.learned) | np.isin(hashes.labelled_template, self.learned)
        )

    def was_pretrained_on(self, examples: Sequence[Example], *, in_part: bool = False) -> NDArray[np.bool_]:
        """Return for each row whether all its texts, or copies or near-copies of them, were pretrained on.

        Where a text joins several columns, cells that make up most of the row are enough. With `in_part`, any
        one cell is, unless it is only a word or two.
        """
        if not len(self.pretrained):
            return np.zeros(len(examples), bool)

        def is_known(text: str) -> bool:
            key = np.uint64(passage_hash(text))
            return bool(key in self.pretrained[np.searchsorted(self.pretrained, key) :][:1])

        def was_read(text: str) -> bool:
            return is_known(text) or all(map(is_known, lines_of(text)))

        def was_seen(example: Example) -> bool:
            texts = [text for text in example.fields.values() if text.strip()]
            if texts and all(map(was_read, texts)):
                return True
            if not (in_part or example.cell_lengths):
                return False
            cells = filter(str.strip, example.cells)
            telling = (cell for cell in cells if len(cell.encode(errors="replace")) >= _FEWEST_TELLING_BYTES)
            known = sum(map(len, filter(was_read, telling)))
            return 2 * known > (0 if in_part else sum(example.cell_lengths))

        return np.fromiter(map(was_seen, examples), bool, len(examples))

    def has_read(self, examples: Sequence[Example]) -> NDArray[np.bool_]:
        """Return for each row whether it was learned, or its text had any other part in making the model."""
        read = np.isin(text_hashes(examples), self.read) | self.was_pretrained_on(examples, in_part=True)
        return self.has_learned(examples) | read

    def save(self, folder: RunFolder) -> None:
        """Write the hashes, if there are any. The provenance goes in the run's record."""
        if self.provenance.hashed_tasks:
            arrays = {"learned": self.learned, "read": self.read}
            arrays |= {"pretrained": self.pretrained} if len(self.pretrained) else {}
            with writing_weights(folder.text_hashes) as draft:
                safetensors.numpy.save_file(arrays, draft)

    @classmethod
    def load(cls, folder: RunFolder, provenance: Provenance) -> "SeenRows":
        """Read a run's hashes. If their file was deleted, return only the names of the tasks."""
        if not provenance.hashed_tasks:
            return cls(provenance=provenance)
        try:
            stored = safetensors.numpy.load(folder.text_hashes.read_bytes())
            return cls(stored["learned"], stored["read"], provenance, stored.get("pretrained", _no_hashes()))
        except FileNotFoundError:  # Its owner may have deleted the file before sharing the run.
            return cls(provenance=provenance).without_hashes()
        except (OSError, SafetensorError, KeyError) as error:
            raise damaged(folder.text_hashes, "it cannot be read") from error
