"""A site's answer to each letter. Nothing here knows of Flower."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from uuid import uuid4

import torch

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.devices import find_device
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.privacy.accounts import Account, sample_rate
from gluetune.recipes.recipe import Recipe
from gluetune.sites import letters, vetting
from gluetune.sites.holding import Holding, Terms
from gluetune.sites.letters import REFUSALS, Form, Order, Plan, Refusal, Reply, Spending
from gluetune.sites.post import printable
from gluetune.sites.shelf import Shelf
from gluetune.tasks.task import Example, Task
from gluetune.training.build import assemble, equip_for_training, place
from gluetune.training.fedavg.clients import Member, Upload, fault_in
from gluetune.training.fedavg.rounds import most_steps


@dataclass
class _Engagement:
    """A plan that the site has agreed to, in the site's own terms."""

    plan: Plan
    recipe: Recipe
    task: Task
    examples: Sequence[Example]
    pretrained: Pretrained
    device: torch.device
    account: Account | None
    #: The most that the run can ask of one site.
    steps: int

    @cached_property
    def model(self) -> Model:
        try:
            model = place(assemble(self.recipe, self.task, self.pretrained), self.device)
            return equip_for_training(model, self.recipe)
        except UsageError as error:
            raise Refusal("model", error) from error


class Site:
    def __init__(self, number: int, holding: Holding, terms: Terms) -> None:
        self.number, self.holding, self.terms = number, holding, terms
        self.device, self.shelf = find_device(terms.device), Shelf.of(terms.model)
        self.rounds = 0
        #: Whether a step fails can depend on the rows, so a site with a limit lets that be seen only once.
        self.must_stop = False
        self._engaged: _Engagement | None = None

    def answer(self, letter: bytes) -> bytes:
        reply = Reply(form=Form.of(self.holding.task), rows=len(self.holding.examples))
        try:
            return self._obey(letter, reply)
        except Refusal as refusal:
            code, detail = refusal.code, refusal.detail
        except Exception as error:
            code, detail = "failed", f"{type(error).__name__}: {error}"
            self._engaged = None
        log.warning("This site told the coordinator that %s. %s", REFUSALS[code], printable(detail))
        return letters.write(reply.model_copy(update={"refusal": code}))

    def _obey(self, letter: bytes, reply: Reply) -> bytes:
        try:
            order = letters.read_head(Order, letter)
        except ValueError:
            raise Refusal("unreadable") from None
        if order.plan is None:
            return letters.write(reply)
        if self._engaged is None or self._engaged.plan != order.plan:
            self._engaged = None  # Frees the last run's model before the next one loads.
            self._engaged = self._engage(order.plan)
        job = self._engaged
        if order.round is None:
            self._enrol(job, resumed=order.resumed)
            return letters.write(reply.model_copy(update={"spending": self._spending(job)}))
        tensors, loss, _ = self._train(job, order.round, letter)
        loss = loss if loss is not None and abs(loss) <= letters.LARGEST_LOSS else None
        spending = self._spending(job)
        total = f" These rows have spent ε = {spending.total_epsilon:.2f} in all." if spending else ""
        log.info(
            "Trained round %s of %s.%s", order.round + 1, job.recipe.steps // job.recipe.local_steps, total
        )
        return letters.write(reply.model_copy(update={"loss": loss, "spending": spending}), tensors)

    def _engage(self, plan: Plan) -> _Engagement:
        holding, terms = self.holding, self.terms
        if holding.max_epsilon is not None and plan.recipe.privacy is None:
            raise Refusal("not_private")
        vetting.check_limits(plan.recipe)
        examples, task = holding.labelled_as(plan.task), plan.task.task("site")
        pretrained = self.shelf.find(plan.backbone)
        recipe = vetting.rebuilt(plan.recipe, task, len(examples), pretrained, self.device, plan.sites)
        recipe.micro_batch_size = min(
            filter(None, [recipe.micro_batch_size, terms.micro_batch_size]), default=None
        )
        recipe.recompute |= terms.recompute
        account, steps = None, most_steps(recipe, plan.sites)
        if recipe.privacy:
            rate = sample_rate(recipe.batch_size, len(examples))
            try:
                account = Account.calibrated(holding.ledger, recipe.privacy, rate, steps)
            except UsageError as error:
                raise Refusal("budget", error) from error
            holding.check_alone(account.event(steps))
        return _Engagement(plan, recipe, task, examples, pretrained, self.device, account, steps)

    def _enrol(self, job: _Engagement, *, resumed: bool) -> None:
        """Only a courtesy to the coordinator. It is each round's check that keeps to the limit."""
        with self.holding.affording(job.account, job.recipe.local_steps if resumed else job.steps):
            values = job.model.trained_values()
        privacy = f"at ε = {job.recipe.privacy.epsilon:g}" if job.recipe.privacy else "without privacy"
        log.info(f"Ready for {job.recipe.method} on {job.pretrained.id}: {values:,} values, {privacy}.")

    def _train(self, job: _Engagement, round: int, letter: bytes) -> Upload:
        recipe = job.recipe
        if round >= recipe.steps // recipe.local_steps:
            raise Refusal("recipe", "The run has no such round.")
        with self.holding.affording(job.account, recipe.local_steps):
            expected = job.model.saved()
            if fault := fault_in(state := letters.read_tensors(letter, expected), expected):
                raise Refusal("tensors", f"Of what was sent, {fault}.")
            job.model.restore(state)
            if job.account:
                # A row shifts the dropout masks of the rows after it, which whoever knew the seed could see.
                recipe = recipe.model_copy(update={"seed": secrets.randbits(128)})
            member = Member(
                self.number, job.examples, job.account and replace(job.account, attempt=uuid4().hex)
            )
            self.must_stop = self.holding.max_epsilon is not None
            upload = member.train(job.model, recipe, round, state)
            self.must_stop = False
        self.rounds += 1
        return upload

    def _spending(self, job: _Engagement) -> Spending | None:
        if job.account is None:
            return None
        noise, rate, _ = job.account.event(0)
        total = self.holding.ledger.total(job.account.budget.delta)
        return Spending(noise_multiplier=noise, sample_rate=rate, total_epsilon=total)
