"""One holder's share in one run: its noise, what it has spent, and the ledger that is told of each step."""

from dataclasses import dataclass, field
from typing import Self
from uuid import uuid4

from gluetune.errors import UsageError
from gluetune.privacy import accountant
from gluetune.privacy.accountant import Event
from gluetune.privacy.ledger import Holder, Ledger
from gluetune.recipes.recipe import Budget
from gluetune.runs.record import Privacy

_USUAL_DELTA = 1e-5


def settle_delta(asked: float | None, rows: int) -> float:
    """1e-5, or a lower power of ten where that is not below 1 / `rows`."""
    if asked is None:
        return min(_USUAL_DELTA, 10.0 ** -len(str(rows)))
    if asked >= 1 / rows:
        raise UsageError(
            "bad_delta",
            f"--delta {asked:g} is not below 1 / {rows:,} rows, so it would allow a row to be published "
            f"outright. Give less than {1 / rows:.2g}, or leave it out.",
        )
    return asked


def sample_rate(batch_size: int, rows: int) -> float:
    return min(1.0, batch_size / rows)


@dataclass(frozen=True)
class Account:
    ledger: Ledger
    #: With the noise multiplier filled in.
    budget: Budget
    #: No lower than the rate at which rows are really drawn.
    sample_rate: float
    holder: Holder = field(default_factory=Holder)
    #: Steps that are taken again after a crash are another attempt's, and are charged again.
    attempt: str = field(default_factory=lambda: uuid4().hex)

    @classmethod
    def calibrated(
        cls, ledger: Ledger, budget: Budget, rate: float, steps: int, holder: Holder | None = None
    ) -> Self:
        """With enough noise for `steps`, unless `budget` has its noise already."""
        noise = budget.noise_multiplier or accountant.calibrate(budget.epsilon, budget.delta, rate, steps)
        return cls(ledger, budget.model_copy(update={"noise_multiplier": noise}), rate, holder or Holder())

    def event(self, steps: int) -> Event:
        assert self.budget.noise_multiplier is not None
        return Event(self.budget.noise_multiplier, self.sample_rate, steps)

    def charge(self, steps: int = 1) -> None:
        self.ledger.charge(self.attempt, self.holder, self.event(steps))

    def spent(self, steps: int) -> accountant.Spent:
        return accountant.spent((self.event(steps),), self.budget.delta)

    def statement(self, steps: int) -> Privacy:
        delta, spent = self.budget.delta, self.spent(steps)
        return Privacy(
            **self.event(steps)._asdict(),
            **spent._asdict(),
            delta=delta,
            total_epsilon=self.ledger.total(delta),
        )
