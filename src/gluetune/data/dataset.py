"""A task together with its rows."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice
from gluetune.tasks.task import Example, Task


@dataclass(frozen=True)
class Split:
    name: str
    examples: Sequence[Example]
    #: How many rows the whole split has: the official count, or the count before `--limit`.
    full_size: int
    #: The ids of a table's rows that had no text or no label. `predict` answers them all the same.
    skipped: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def partial(self) -> bool:
        return len(self) < self.full_size

    @property
    def labelled(self) -> bool:
        return all(example.label is not None for example in self.examples)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the rows as read, whatever file format they came in."""
        digest = hashlib.sha256()
        for row in self.examples:
            content = [row.id, sorted(row.fields.items()), row.label, row.choices, row.spans]
            digest.update(json.dumps(content).encode())
        return digest.hexdigest()[:16]


@dataclass
class Dataset:
    """Splits are read when first asked for, so scoring MNLI never parses its training file."""

    task: Task
    readers: Mapping[str, Callable[[], Split]]
    #: The splits that are scored unless another is named: MNLI has two, a lone file only itself.
    scored: tuple[str, ...]
    #: Readers add to this as they run.
    notices: list[Notice] = field(default_factory=list)
    _read: dict[str, Split] = field(default_factory=dict, init=False, repr=False)

    def split(self, name: str) -> Split:
        if name not in self.readers:
            raise unknown("split", name, self.readers)
        if name not in self._read:
            self._read[name] = self.readers[name]()
        return self._read[name]

    def splits(self, name: str | None = None) -> list[Split]:
        """The splits that `--split` means: `validation` covers MNLI's `validation_matched` and its twin."""
        if name is None:
            return [self.split(scored) for scored in self.scored]
        family = [known for known in self.readers if known.startswith(f"{name}_")]
        return [self.split(known) for known in ([name] if name in self.readers or not family else family)]

    def corpus(self) -> Split:
        """The training split or, of a lone file or a test set, the rows that there are."""
        return self.split("train" if "train" in self.readers else self.scored[0])

    def labelled_splits(self, name: str | None = None) -> list[Split]:
        splits = self.splits(name)
        for split in splits:
            if not split.labelled:
                raise UsageError(
                    "unlabelled_split",
                    f"The {split.name} split of {self.task.name} has no labels, so it cannot be scored. "
                    "Choose another with --split, or use `gluetune predict`.",
                )
        return splits
