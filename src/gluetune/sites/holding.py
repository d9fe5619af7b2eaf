"""A site's own rows, and the limit on what they may give away."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self, cast

from pydantic import Field

from gluetune.data import sampling
from gluetune.data.sources import open_dataset
from gluetune.data.tables.classes import fixed_by_options
from gluetune.data.tables.options import TableOptions
from gluetune.data.tables.splits import ALL
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.pipeline.privacy import check_classes_are_declared
from gluetune.privacy import accountant
from gluetune.privacy.accountant import Event
from gluetune.privacy.accounts import Account, settle_delta
from gluetune.privacy.ledger import Ledger
from gluetune.recipes.arguments import Count, Keywords, PathText, Seed
from gluetune.sites.letters import Declared, Form, Refusal
from gluetune.sites.post import printable
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.task import Example, Label, Task


class Terms(Keywords):
    """What the site's operator has settled. Nothing that the coordinator sends changes them."""

    max_epsilon: Annotated[float, Field(gt=0)] | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    model: tuple[PathText, ...] = ()
    device: str | None = None
    micro_batch_size: Count | None = None
    recompute: bool = False
    limit: Count | None = None
    data_seed: Seed = 0
    data_dir: Path | None = None


def with_kind(source: Any, table: TableOptions) -> TableOptions:
    """Where the classes are declared, the rows have no say in the kind of answer or the numbering."""
    return table if isinstance(source, str) and find_benchmark(source) else fixed_by_options(table)


@dataclass(frozen=True)
class Holding:
    task: Task
    examples: Sequence[Example]
    ledger: Ledger
    max_epsilon: float | None
    #: That at which `max_epsilon` holds, whatever δ a run has.
    delta: float

    @classmethod
    def read(cls, source: Any, terms: Terms, table: TableOptions) -> Self:
        if terms.delta is not None and terms.max_epsilon is None:
            raise UsageError("bad_option", "--delta belongs to a privacy limit. Give --max-epsilon too.")
        if terms.max_epsilon:
            check_classes_are_declared(source, table, "--max-epsilon")
        dataset = open_dataset(source, data_dir=terms.data_dir, **with_kind(source, table))
        (whole,) = dataset.labelled_splits(ALL if ALL in dataset.readers else "train")
        for notice in dataset.notices:
            log.warning("%s", printable(notice.message))
        rows = sampling.limit(whole, terms.limit, terms.data_seed) if terms.limit else whole
        delta = settle_delta(terms.delta, len(rows))
        held = cls(dataset.task, rows.examples, Ledger.of(whole.examples), terms.max_epsilon, delta)
        if terms.max_epsilon:
            held.ledger.check()
        return held

    def labelled_as(self, wanted: Declared) -> Sequence[Example]:
        """Decided by the site's list of classes and never by its rows, so a refusal tells nothing of them."""
        own = Form.of(self.task)
        if wanted.form != own:
            raise Refusal("task", f"It is for {wanted.form}, and this site has {own}.")
        if own.benchmark or own.kind == "number":
            return self.examples
        spellings = {name.casefold(): name for name in wanted.classes} | {
            name: name for name in wanted.classes
        }
        if len(set(wanted.classes)) < max(2, len(wanted.classes)):
            raise Refusal("task", "Its classes are too few, or repeat.")
        names = {
            name: spellings.get(name) or spellings.get(name.casefold(), "") for name in self.task.classes
        }
        if lacking := [name for name, found in names.items() if not found]:
            raise Refusal("labels", f"{lacking[0]!r} is not among {', '.join(wanted.classes)}.")

        def renamed(label: Label | None) -> Label:
            return (
                tuple(names[name] for name in label) if isinstance(label, tuple) else names[cast(str, label)]
            )

        return [replace(row, label=renamed(row.label)) for row in self.examples]

    def check_alone(self, run: Event) -> None:
        """A run that could never be finished gets none of the budget."""
        if self.max_epsilon is not None:
            self._check(accountant.spent((run,), self.delta).epsilon)

    @contextmanager
    def affording(self, account: Account | None, steps: int) -> Iterator[None]:
        """Holds the ledger meanwhile, so that two federations on these rows cannot both spend the rest."""
        if self.max_epsilon is None:
            yield
            return
        assert account is not None
        with self.ledger.locked():
            self._check(self.ledger.total(self.delta, [account.event(steps)]))
            yield

    def _check(self, total: float) -> None:
        if not total <= cast(float, self.max_epsilon):
            raise Refusal("budget", f"It would come to ε = {total:.2f} at δ = {self.delta:g}.")
