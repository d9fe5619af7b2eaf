"""Present real sites to FedAvg as its clients, so that they go through the same rounds as a simulation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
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
from gluetune.sites import messages
from gluetune.sites.coordinator import Coordinator, format_reasons
from gluetune.sites.messages import REFUSALS, Plan, PrivacySpending, Refusal, Request, TaskDeclaration
from gluetune.sites.validation import check_limits
from gluetune.tasks.task import Task
from gluetune.training.checkpoints import Tensors
from gluetune.training.fedavg.clients import Upload
from gluetune.training.fedavg.rounds import Clients, federation_options, max_client_steps


@dataclass
class RemoteClients(Clients):
    """FedAvg clients that are other machines, each running `federate join`."""

    coordinator: Coordinator
    task: Task
    _plan: Plan = field(init=False)
    #: The reason of each site that refused the run at the start. Such a site is not asked again.
    _refused: dict[str, str] = field(init=False, default_factory=dict)
    _spending: dict[str, PrivacySpending] = field(init=False, default_factory=dict)

    def sizes(self) -> list[int]:
        return [reply.rows for reply in self.coordinator.present_sites().values()]

    def enrol(
        self, recipe: Recipe, pretrained: Pretrained | None = None, *, resumed: bool = False
    ) -> list[Client]:
        """Ask each connected site whether it accepts the run, and refuse to start without a quorum."""
        self._plan, coordinator = self._make_plan(recipe, pretrained), self.coordinator
        rows = {name: reply.rows for name, reply in coordinator.present_sites().items()}
        absent, num_sites = coordinator.absent_sites(), len(coordinator.names)
        request = messages.encode(Request(plan=self._plan, resumed=resumed))
        answers = coordinator.ask(list(rows), request, coordinator.reply_timeout)
        for name, answer in zip(list(rows), answers, strict=True):
            if isinstance(answer, str):
                absent[name] = answer
            elif answer[0].refusal:
                self._refused[name], rows[name] = REFUSALS[answer[0].refusal], 0
            elif answer[0].spending:
                self._spending[name] = answer[0].spending
        left_out = absent | self._refused
        if (ready := num_sites - len(left_out)) < federation_options(recipe).quorum * num_sites:
            message = f"Only {ready} of {num_sites} sites can take part. {format_reasons(left_out)}."
            raise UsageError("refused", message) if self._refused else RunError("too_few_clients", message)
        if left_out:
            log.warning("Starting without %s.", format_reasons(left_out))
        return [Client(name=name, rows=rows.get(name, 0)) for name in coordinator.names]

    def _make_plan(self, recipe: Recipe, pretrained: Pretrained | None) -> Plan:
        """Return the sites' plan, without this machine's paths, or raise if sites would refuse the recipe."""
        if pretrained is None:
            raise UsageError("bad_combination", f"{recipe.method} has no pretrained model to send to sites.")
        replace(pretrained, only_safetensors=True).weight_files()
        try:
            check_limits(recipe)
        except Refusal as refusal:
            raise UsageError("not_for_sites", refusal.detail) from None
        name = Path(pretrained.id).name if Path(pretrained.id).is_absolute() else pretrained.id
        model_id = f"./{name}" if pretrained.is_folder else name  # A folder must not pass for a hub id.
        return Plan(
            task=TaskDeclaration.of(self.task),
            recipe=recipe.model_copy(update={"model": name}),
            backbone=pretrained.pinned().model_copy(update={"id": model_id}),
            sites=len(self.coordinator.names),
        )

    def exchange(
        self, model: Model, round: int, drawn: Sequence[int], state: Tensors
    ) -> Iterator[tuple[int, Upload | str]]:
        """Send the global weights to the drawn sites, and yield each one's upload or why it has none."""
        coordinator = self.coordinator
        # Frozen weights go too, so that no site has to draw the same random numbers as this machine did.
        request = messages.encode(Request(plan=self._plan, round=round), model.saved() | state)
        names = [coordinator.names[number] for number in drawn]
        asked = [name for name in names if name not in self._refused]
        answers = coordinator.ask(asked, request, coordinator.reply_timeout)
        for number, name in zip(drawn, names, strict=True):
            answer = self._refused.get(name) or next(answers)
            if isinstance(answer, str):
                yield number, answer
            elif (reply := answer[0]).refusal:
                yield number, REFUSALS[reply.refusal]
            else:
                if reply.spending:
                    self._spending[name] = reply.spending
                loss = None if self._plan.recipe.privacy else reply.loss
                yield number, Upload(messages.decode_tensors(answer[1], state), loss, reply.rows)

    def privacy(self, clients: Sequence[Client]) -> Privacy | None:
        """Fill in each site's ε, and return the privacy statement of the site that spent the most.

        Every round that a site was drawn for counts, since it may have trained even if its reply was lost.
        """
        if (budget := self._plan.recipe.privacy) is None:
            return None
        statements = []
        for client in clients:
            if client.rows:
                statements.append(statement := self._statement(client, budget))
                client.epsilon = statement.epsilon
        highest = {"total_epsilon": max(statement.total_epsilon for statement in statements)}
        return max(statements, key=lambda statement: statement.epsilon).model_copy(update=highest)

    def _statement(self, client: Client, budget: Budget) -> Privacy:
        """Return the privacy that one site has spent, from the noise and the sample rate that it reported."""
        recipe = self._plan.recipe
        if reported := self._spending.get(client.name):
            noise, rate = reported.noise_multiplier, reported.sample_rate
        else:  # The site trained only before the run was resumed, so its calibration is repeated here.
            rate, steps = (
                sample_rate(recipe.batch_size, client.rows),
                max_client_steps(recipe, self._plan.sites),
            )
            noise = accountant.calibrate(budget.epsilon, budget.delta, rate, steps)
        event = Event(noise, rate, client.rounds * recipe.local_steps)
        spent = accountant.spent((event,), budget.delta)
        total = max(spent.epsilon, reported.total_epsilon if reported else 0)
        return Privacy(**event._asdict(), **spent._asdict(), delta=budget.delta, total_epsilon=total)
