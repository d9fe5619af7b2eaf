"""The privacy account of one run, or of one client in it: its noise and the steps that it has paid for."""

from dataclasses import dataclass, field
from typing import Self
from uuid import uuid4

from gluetune.errors import UsageError
from gluetune.privacy import accountant
from gluetune.privacy.accountant import Event
from gluetune.privacy.ledger import Ledger, Shard
from gluetune.recipes.recipe import Budget
from gluetune.runs.record import Privacy

_USUAL_DELTA = 1e-5


def choose_delta(asked: float | None, rows: int) -> float:
    """Return the δ of a run on `rows` training rows, and refuse a `--delta` that is not below 1 / `rows`.

    The default is 1e-5, or a lower power of ten where that would be too high.
    """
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
    """Return the probability with which Poisson sampling puts a row in a batch."""
    return min(1.0, batch_size / rows)


@dataclass(frozen=True)
class Account:
    """Records the private steps of one run, or of one client, in the ledger, and computes their ε."""

    ledger: Ledger
    #: The target ε and δ, with the noise multiplier filled in.
    budget: Budget
    #: The rate that is accounted for. It is never lower than the rate at which rows are really drawn.
    sample_rate: float
    shard: Shard = field(default_factory=Shard)
    #: Identifies this process's steps. Steps that are repeated after a crash are charged again.
    attempt: str = field(default_factory=lambda: uuid4().hex)

    @classmethod
    def calibrated(
        cls, ledger: Ledger, budget: Budget, rate: float, steps: int, shard: Shard | None = None
    ) -> Self:
        """Open an account with enough noise for `steps` at the sampling `rate`, unless `budget` sets it."""
        noise = budget.noise_multiplier or accountant.calibrate(budget.epsilon, budget.delta, rate, steps)
        return cls(ledger, budget.model_copy(update={"noise_multiplier": noise}), rate, shard or Shard())

    def event(self, steps: int) -> Event:
        """Describe `steps` of this account for the accountant."""
        assert self.budget.noise_multiplier is not None
        return Event(self.budget.noise_multiplier, self.sample_rate, steps)

    def charge(self, steps: int = 1) -> None:
        """Record in the ledger that `steps` more steps were taken."""
        self.ledger.charge(self.attempt, self.shard, self.event(steps))

    def spent(self, steps: int) -> accountant.Spent:
        """Return the ε of `steps` of this account, without any other run's."""
        return accountant.spent((self.event(steps),), self.budget.delta)

    def statement(self, steps: int) -> Privacy:
        """Return the guarantee to record after `steps`, including the total ε of all runs on these rows."""
        delta, spent = self.budget.delta, self.spent(steps)
        return Privacy(
            **self.event(steps)._asdict(),
            **spent._asdict(),
            delta=delta,
            total_epsilon=self.ledger.total(delta),
        )
