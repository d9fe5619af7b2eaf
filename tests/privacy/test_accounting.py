import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from gluetune import UsageError
from gluetune.privacy.accountant import Event, calibrate, renyi, renyi_epsilon, spent
from gluetune.privacy.accounts import choose_delta
from gluetune.privacy.ledger import Ledger, Shard
from gluetune.tasks.task import Example

DELTA = 1e-5
ROWS = [Example(str(row), {"text": f"row {row}"}, "yes") for row in range(5)]


def epsilon(*events):
    return spent(events, DELTA).epsilon


@pytest.mark.parametrize(
    ("event", "by_renyi"),
    [
        (Event(1.0, 1, 1), 4.729),
        (Event(1.0, 0.01, 1000), 2.101),
        (Event(1.1, 256 / 60000, 14062), 2.597),
        (Event(1.0, 16 / 3367, 400), 1.013),
        (Event(1.0, 16 / 3367, 2000), 1.399),
        (Event(1.0, 2000 / 67349, 674), 5.468),
    ],
)
def test_epsilon_agrees_with_an_independent_accountant(event, by_renyi):
    dp = pytest.importorskip("dp_accounting")
    step = dp.PoissonSampledDpEvent(event.sample_rate, dp.GaussianDpEvent(event.noise_multiplier))
    theirs = dp.pld.PLDAccountant().compose(step, event.steps).get_epsilon(DELTA)
    assert spent((event,), DELTA) == (pytest.approx(theirs, abs=0.02), "prv")
    assert epsilon(event) >= theirs
    assert renyi_epsilon(renyi([event]), DELTA) == pytest.approx(by_renyi, abs=0.01)


def test_unlike_events_add_up_as_in_an_independent_accountant():
    dp = pytest.importorskip("dp_accounting")
    events, theirs = (Event(1.0, 0.01, 300), Event(2.0, 0.1, 31), Event(1.5, 0.05, 8)), dp.pld.PLDAccountant()
    for noise, rate, steps in events:
        theirs.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)
    assert theirs.get_epsilon(DELTA) <= epsilon(*events) < theirs.get_epsilon(DELTA) + 0.02


@pytest.mark.parametrize(("budget", "steps", "noise"), [(1, 400, 0.83), (3, 400, 0.62), (1, 2000, 1.08)])
def test_calibrated_noise_is_just_enough(budget, steps, noise):
    found = calibrate(budget, DELTA, 16 / 3367, steps)
    assert found == pytest.approx(noise, abs=0.01)
    assert 0.98 * budget < epsilon(Event(found, 16 / 3367, steps)) <= budget


def test_a_budget_that_no_noise_meets_is_refused():
    with pytest.raises(UsageError, match="Raise --epsilon"):
        calibrate(1e-4, DELTA, 1.0, 100)


def test_too_little_noise_for_the_tight_accountant_still_gets_a_bound():
    assert spent((Event(0.07, 0.001, 400),), DELTA).accountant == "rdp"


def test_a_history_too_large_for_the_tight_accountant_still_gets_a_bound():
    events = tuple(Event(20 + run / 100, 1.0, 200) for run in range(60))
    assert spent(events, DELTA) == (renyi_epsilon(renyi(events), DELTA), "rdp")


@pytest.mark.slow
def test_accounting_leaves_the_callers_logging_alone():
    script = (
        "import logging; from gluetune.privacy.accountant import Event, spent\n"
        "spent((Event(2.0, 1.0, 1),), 1e-5); assert not logging.root.handlers"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_delta_stays_below_one_over_the_rows():
    assert [choose_delta(None, rows) for rows in (8, 99_999, 100_000, 392_702)] == pytest.approx(
        [1e-5, 1e-5, 1e-6, 1e-6]
    )
    with pytest.raises(UsageError, match="not below 1 / 100 rows"):
        choose_delta(0.01, 100)


def test_a_ledger_belongs_to_the_texts_whatever_their_order_ids_and_labels():
    again = [Example(f"x{row.id}", row.fields, "no") for row in reversed(ROWS)]
    assert Ledger.of(again) == Ledger.of(ROWS) != Ledger.of(ROWS[1:])


def test_reruns_add_up_and_clients_of_one_division_do_not():
    ledger = Ledger.of(ROWS)
    assert ledger.total(DELTA) == 0
    for client, steps in (("a", 10), ("b", 30)):
        ledger.charge("first", Shard("one", client), Event(2.0, 0.1, steps))
    assert ledger.total(DELTA) == epsilon(Event(2.0, 0.1, 30))
    ledger.charge("second", Shard("one", "a"), Event(2.0, 0.1, 25))
    assert ledger.total(DELTA) == epsilon(Event(2.0, 0.1, 35))
    ledger.charge("third", Shard("other", "a"), Event(2.0, 0.1, 5))
    ledger.charge("fourth", Shard(), Event(2.0, 0.1, 2))
    assert ledger.total(DELTA, planned=[Event(2.0, 0.1, 8)]) == epsilon(Event(2.0, 0.1, 50))


def test_a_row_has_spent_what_all_the_ledgers_that_hold_it_say():
    rows = [Example("", {"text": f"row {number}"}) for number in range(9)]
    for held, steps in ((rows[:3], 10), (rows[2:5], 5), (rows[6:8], 12)):
        Ledger.of(held).charge("run", Shard(), Event(2.0, 0.1, steps))
    retyped = [Example("", {"text": row.fields["text"].upper()}) for row in rows]
    assert Ledger.of(retyped).total(DELTA, planned=[Event(2.0, 0.1, 1)]) == epsilon(Event(2.0, 0.1, 16))
    assert Ledger.of(rows[3:]).total(DELTA) == epsilon(Event(2.0, 0.1, 12))
    assert Ledger.of(rows[8:]).total(DELTA) == 0


def test_too_many_overlapping_ledgers_count_as_if_they_all_held_one_row():
    rows = [Example("", {"text": f"row {number}"}) for number in range(10)]
    for row in rows:
        Ledger.of([row]).charge("run", Shard(), Event(2.0, 0.1, 1))
    assert Ledger.of(rows).total(DELTA) == epsilon(Event(2.0, 0.1, 10))


def test_many_unlike_clients_get_a_total_that_covers_each():
    ledger = Ledger.of(ROWS)
    events = [Event(2.0, 0.05 + client / 1000, 3) for client in range(6)]
    for division in ("one", "other"):
        for client, event in enumerate(events):
            ledger.charge("run", Shard(division, str(client)), event)
    worst = events[-1]._replace(steps=6)
    assert epsilon(worst) <= ledger.total(DELTA) == pytest.approx(renyi_epsilon(renyi([worst]), DELTA))


def test_a_damaged_or_newer_ledger_is_refused_and_kept():
    ledger = Ledger.of(ROWS)
    ledger.charge("run", Shard(), Event(1.0, 0.1, 1))
    with closing(sqlite3.connect(ledger.path)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(UsageError, match="Upgrade gluetune"):
        ledger.total(DELTA)
    ledger.path.write_bytes(b"not a database" * 20)
    with pytest.raises(UsageError, match="cannot be used"):
        ledger.charge("run", Shard(), Event(1.0, 0.1, 1))
    assert ledger.path.read_bytes().startswith(b"not a database")
