"""The training rows that a site holds, and its operator's limits on how they may be used."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self, cast

from pydantic import Field

from gluetune.data import sampling
from gluetune.data.sources import open_dataset
from gluetune.data.tables.classes import fixed_by_options
from gluetune.data.tables.folders import ALL
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.pipeline.privacy import check_classes_are_declared
from gluetune.privacy import accountant
from gluetune.privacy.accountant import Event
from gluetune.privacy.accounts import Account, choose_delta
from gluetune.privacy.ledger import Ledger
from gluetune.recipes.arguments import Keywords, PathText
from gluetune.recipes.options import Count, Seed
from gluetune.sites.flower.ipc import one_line
from gluetune.sites.messages import Refusal, TaskDeclaration, TaskForm
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.task import Example, Label, Task


class SitePolicy(Keywords):
    """The options that a site's operator gave to `federate join`, which the coordinator cannot change."""

    max_epsilon: Annotated[float, Field(gt=0)] | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    model: tuple[PathText, ...] = ()
    device: str | None = None
    micro_batch_size: Count | None = None
    recompute: bool = False
    limit: Count | None = None
    data_seed: Seed = 0
    data_dir: Path | None = None


def with_fixed_labels(source: Any, table: TableOptions) -> TableOptions:
    """Return table options under which declared classes, and not the rows, fix the labels' kind and order."""
    return table if isinstance(source, str) and find_benchmark(source) else fixed_by_options(table)


@dataclass(frozen=True)
class LocalData:
    """A site's training rows, with the ledger and the limit of the privacy that they may spend."""

    task: Task
    examples: Sequence[Example]
    ledger: Ledger
    max_epsilon: float | None
    #: The δ at which `max_epsilon` holds, whatever δ a run has.
    delta: float

    @classmethod
    def read(cls, source: Any, policy: SitePolicy, table: TableOptions) -> Self:
        """Load the training rows of `source`, any task that `train` accepts, and find their ledger."""
        if policy.delta is not None and policy.max_epsilon is None:
            raise UsageError("bad_option", "--delta belongs to a privacy limit. Give --max-epsilon too.")
        if policy.max_epsilon:
            check_classes_are_declared(source, table, "--max-epsilon")
        dataset = open_dataset(source, data_dir=policy.data_dir, **with_fixed_labels(source, table))
        (all_rows,) = dataset.labelled_splits(ALL if ALL in dataset.readers else "train")
        for notice in dataset.notices:
            log.warning("%s", one_line(notice.message))
        rows = sampling.limit(all_rows, policy.limit, policy.data_seed) if policy.limit else all_rows
        delta, ledger = choose_delta(policy.delta, len(rows)), Ledger.of(all_rows.examples)
        if policy.max_epsilon:
            ledger.check()
        return cls(dataset.task, rows.examples, ledger, policy.max_epsilon, delta)

    def examples_for(self, wanted: TaskDeclaration) -> Sequence[Example]:
        """Return the examples with their labels spelt as in the coordinator's task, or refuse that task.

        A refusal depends on the site's list of classes and never on its rows, so it reveals nothing of them.
        """
        form = TaskForm.of(self.task)
        if wanted.form != form:
            raise Refusal("task", f"The run is for {wanted.form}, and this site has {form}.")
        if form.benchmark or form.kind == "number":
            return self.examples
        if len(set(wanted.classes)) < max(2, len(wanted.classes)):
            raise Refusal("task", "The run has fewer than two classes, or names one twice.")
        spellings = {name.casefold(): name for name in wanted.classes}
        spellings |= {name: name for name in wanted.classes}
        names = {}
        for name in self.task.classes:
            names[name] = spellings.get(name) or spellings.get(name.casefold(), "")
            if not names[name]:
                raise Refusal("labels", f"{name!r} is not among {', '.join(wanted.classes)}.")

        def respell(label: Label | None) -> Label:
            return (
                tuple(map(names.__getitem__, label)) if isinstance(label, tuple) else names[cast(str, label)]
            )

        return [replace(row, label=respell(row.label)) for row in self.examples]

    def check_whole_run(self, run: Event) -> None:
        """Refuse a run that would pass the limit by itself, so that no budget is wasted on starting it."""
        if self.max_epsilon is not None:
            self._check_limit(accountant.spent((run,), self.delta).epsilon)

    @contextmanager
    def within_budget(self, account: Account | None, steps: int) -> Iterator[None]:
        """Refuse `steps` more private steps if they would take the ledger's total past the site's limit.

        The ledger stays locked during the block, so that two federations cannot both spend what is left.
        """
        if self.max_epsilon is None:
            yield
            return
        assert account is not None
        with self.ledger.locked():
            self._check_limit(self.ledger.total(self.delta, [account.event(steps)]))
            yield

    def _check_limit(self, epsilon: float) -> None:
        if not epsilon <= cast(float, self.max_epsilon):  # This form also refuses NaN.
            raise Refusal("budget", f"It would come to ε = {epsilon:.2f} at δ = {self.delta:g}.")
