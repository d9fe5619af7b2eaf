"""Real sites as the clients of the ordinary rounds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.model import Model
from gluetune.errors import RunError, UsageError
from gluetune.messages import log
from gluetune.privacy import accountant
from gluetune.privacy.accountant import Event
from gluetune.privacy.accounts import sample_rate
from gluetune.recipes.recipe import Budget, Recipe
from gluetune.runs.record import Client, Privacy
from gluetune.sites import letters, vetting
from gluetune.sites.calling import Switchboard, listed, present
from gluetune.sites.letters import REFUSALS, Declared, Order, Plan, Refusal, Spending
from gluetune.tasks.task import Task
from gluetune.training.checkpoints import Tensors
from gluetune.training.fedavg.clients import Upload
from gluetune.training.fedavg.rounds import Clients, most_steps, options_of


@dataclass
class Sites(Clients):
    switchboard: Switchboard
    task: Task
    _plan: Plan = field(init=False)
    #: Those that would not take part, with the reason. They are not asked again.
    _refused: dict[str, str] = field(init=False, default_factory=dict)
    _spending: dict[str, Spending] = field(init=False, default_factory=dict)

    def sizes(self) -> list[int]:
        return [reply.rows for reply in present(self.switchboard).values()]

    def enrol(
        self, recipe: Recipe, pretrained: Pretrained | None = None, *, resumed: bool = False
    ) -> list[Client]:
        self._plan = self._planned(recipe, pretrained)
        switchboard, rows = (
            self.switchboard,
            {name: reply.rows for name, reply in present(self.switchboard).items()},
        )
        missing = {name: own for name, own in switchboard.roll.items() if isinstance(own, str)}
        letter = letters.write(Order(plan=self._plan, resumed=resumed))
        for name, answer in zip(rows, switchboard.ask(list(rows), letter, switchboard.timeout), strict=True):
            if isinstance(answer, str):
                missing[name] = answer
            elif answer[0].refusal:
                self._refused[name] = REFUSALS[answer[0].refusal]
            elif answer[0].spending:
                self._spending[name] = answer[0].spending
        ready = len(switchboard.names) - len(left_out := missing | self._refused)
        if ready < options_of(recipe).quorum * len(switchboard.names):
            message = f"Only {ready} of {len(switchboard.names)} sites can take part. {listed(left_out)}."
            raise UsageError("refused", message) if self._refused else RunError("too_few_clients", message)
        if left_out:
            log.warning("Starting without %s.", listed(left_out))
        return [
            Client(name=name, rows=0 if name in self._refused else rows.get(name, 0))
            for name in switchboard.names
        ]

    def _planned(self, recipe: Recipe, pretrained: Pretrained | None) -> Plan:
        if pretrained is None:
            raise UsageError(
                "bad_combination", f"{recipe.method} has no pretrained model for sites to train."
            )
        try:
            vetting.check_limits(recipe)
        except Refusal as refusal:
            raise UsageError("not_for_sites", refusal.detail) from None
        name = Path(pretrained.id).name if Path(pretrained.id).is_absolute() else pretrained.id
        return Plan(
            task=Declared.of(self.task),
            recipe=recipe.model_copy(update={"model": name}),
            # A folder's name must not pass for a hub id.
            backbone=pretrained.pinned().model_copy(
                update={"id": f"./{name}" if pretrained.is_folder else name}
            ),
            sites=len(self.switchboard.names),
        )

    def exchange(
        self, model: Model, round: int, drawn: Sequence[int], state: Tensors
    ) -> Iterator[tuple[int, Upload | str]]:
        switchboard = self.switchboard
        # Frozen weights go too, so that no site has to draw the same random numbers as this machine did.
        letter = letters.write(Order(plan=self._plan, round=round), model.saved() | state)
        asked = [name for number in drawn if (name := switchboard.names[number]) not in self._refused]
        answers = switchboard.ask(asked, letter, switchboard.timeout)
        for number in drawn:
            name = switchboard.names[number]
            answer = self._refused.get(name) or next(answers)
            if isinstance(answer, str):
                yield number, answer
                continue
            reply, whole = answer
            if reply.refusal:
                yield number, REFUSALS[reply.refusal]
                continue
            if reply.spending:
                self._spending[name] = reply.spending
            loss = None if self._plan.recipe.privacy else reply.loss
            yield number, Upload(letters.read_tensors(whole, state), loss, reply.rows)

    def privacy(self, clients: Sequence[Client]) -> Privacy | None:
        """Every round that a site was drawn for counts, since it may have trained without being heard."""
        if (budget := self._plan.recipe.privacy) is None:
            return None
        statements = []
        for client in clients:
            if client.rows:
                statements.append(statement := self._statement(client, budget))
                client.epsilon = statement.epsilon
        highest = {"total_epsilon": max(own.total_epsilon for own in statements)}
        return max(statements, key=lambda own: own.epsilon).model_copy(update=highest)

    def _statement(self, client: Client, budget: Budget) -> Privacy:
        recipe = self._plan.recipe
        if told := self._spending.get(client.name):
            noise, rate = told.noise_multiplier, told.sample_rate
        else:  # It trained only before the run was resumed, and calibrated as is done here.
            rate = sample_rate(recipe.batch_size, client.rows)
            noise = accountant.calibrate(
                budget.epsilon, budget.delta, rate, most_steps(recipe, self._plan.sites)
            )
        event = Event(noise, rate, client.rounds * recipe.local_steps)
        spent = accountant.spent((event,), budget.delta)
        total = max(spent.epsilon, told.total_epsilon if told else 0)
        return Privacy(**event._asdict(), **spent._asdict(), delta=budget.delta, total_epsilon=total)
