"""The client at a site, which checks each request, trains and replies. It knows nothing of Flower."""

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
from gluetune.sites import messages
from gluetune.sites.flower.ipc import one_line
from gluetune.sites.local_data import LocalData, SitePolicy
from gluetune.sites.messages import REFUSALS, Plan, PrivacySpending, Refusal, Reply, Request, TaskForm
from gluetune.sites.validation import AllowedModels, check_limits, rebuild_recipe
from gluetune.tasks.task import Example, Task
from gluetune.training.build import add_training_parts, build_model
from gluetune.training.fedavg.clients import LocalClient, Upload, why_unusable
from gluetune.training.fedavg.rounds import max_client_steps


@dataclass
class _AcceptedRun:
    """A plan that the site has accepted, with the recipe, task and model that the site built for it."""

    plan: Plan
    recipe: Recipe
    task: Task
    examples: Sequence[Example]
    pretrained: Pretrained
    device: torch.device
    account: Account | None
    #: The most steps that the run can ask of one site.
    max_steps: int

    @cached_property
    def model(self) -> Model:
        try:
            model = build_model(self.recipe, [self.task], self.pretrained, self.device)
            return add_training_parts(model, self.recipe)
        except UsageError as error:
            raise Refusal("model", error) from error


class SiteClient:
    """Answers the coordinator's messages at one site, by training on `data` as far as `policy` allows."""

    def __init__(self, number: int, data: LocalData, policy: SitePolicy) -> None:
        self.number, self.data, self.policy = number, data, policy
        self.device, self.allowed_models = find_device(policy.device), AllowedModels(policy.model)
        self.rounds_trained = 0
        #: Whether a step fails can depend on the rows, so a site with a privacy limit leaves after a failure.
        self.must_stop = False
        self._run: _AcceptedRun | None = None

    def answer(self, message: bytes) -> bytes:
        """Return the reply to a message. An error becomes a refusal's code, whose details stay in the log."""
        reply = Reply(form=TaskForm.of(self.data.task), rows=len(self.data.examples))
        try:
            return self._handle(message, reply)
        except Refusal as refusal:
            code, detail = refusal.code, refusal.detail
        except Exception as error:
            code, detail = "failed", f"{type(error).__name__}: {error}"
            self._run = None
        log.warning("This site told the coordinator that %s. %s", REFUSALS[code], one_line(detail))
        return messages.encode(reply.model_copy(update={"refusal": code}))

    def _handle(self, message: bytes, reply: Reply) -> bytes:
        """Answer a roll call, a proposed run or a round, by adding to `reply`, which describes the rows."""
        try:
            request = messages.decode_header(Request, message)
        except ValueError:
            raise Refusal("unreadable") from None
        if request.plan is None:
            return messages.encode(reply)
        if self._run is None or self._run.plan != request.plan:
            self._run = None  # This frees the last run's model before the next one loads.
            self._run = self._accept(request.plan)
        run = self._run
        if request.round is None:
            self._get_ready(run, resumed=request.resumed)
            return messages.encode(reply.model_copy(update={"spending": self._spending(run)}))
        tensors, loss, _ = self._train_round(run, request.round, message)
        loss = loss if loss is not None and abs(loss) <= messages.MAX_LOSS else None
        spending, num_rounds = self._spending(run), run.recipe.steps // run.recipe.local_steps
        total = f" These rows have spent ε = {spending.total_epsilon:.2f} in all." if spending else ""
        log.info("Trained round %s of %s.%s", request.round + 1, num_rounds, total)
        return messages.encode(reply.model_copy(update={"loss": loss, "spending": spending}), tensors)

    def _accept(self, plan: Plan) -> _AcceptedRun:
        """Check a plan against the site's rows and policy, and calibrate its noise. Raises `Refusal`."""
        if self.data.max_epsilon is not None and plan.recipe.privacy is None:
            raise Refusal("not_private")
        check_limits(plan.recipe)
        examples, task = self.data.examples_for(plan.task), plan.task.to_task("site")
        pretrained = self.allowed_models.find(plan.backbone)
        recipe = rebuild_recipe(plan.recipe, task, len(examples), pretrained, self.device, plan.sites)
        if limit := self.policy.micro_batch_size:
            recipe = recipe.replace(micro_batch_size=min(recipe.micro_batch_size or limit, limit))
        recipe = recipe.replace(recompute=recipe.recompute or self.policy.recompute)
        account, max_steps = None, max_client_steps(recipe, plan.sites)
        if recipe.privacy:
            rate = sample_rate(recipe.batch_size, len(examples))
            try:
                account = Account.calibrated(self.data.ledger, recipe.privacy, rate, max_steps)
            except UsageError as error:
                raise Refusal("budget", error) from error
            self.data.check_whole_run(account.event(max_steps))
        return _AcceptedRun(plan, recipe, task, examples, pretrained, self.device, account, max_steps)

    def _get_ready(self, run: _AcceptedRun, *, resumed: bool) -> None:
        """Load the run's model, and refuse early if the remaining privacy budget cannot cover the run.

        That only saves the coordinator's time. The check before each round is what enforces the limit.
        """
        with self.data.within_budget(run.account, run.recipe.local_steps if resumed else run.max_steps):
            values = run.model.trained_values()
        privacy = f"at ε = {run.recipe.privacy.epsilon:g}" if run.recipe.privacy else "without privacy"
        log.info(f"Ready for {run.recipe.method} on {run.pretrained.id}: {values:,} values, {privacy}.")

    def _train_round(self, run: _AcceptedRun, round: int, message: bytes) -> Upload:
        """Take one round's local steps from the weights in `message`, and return the trained weights."""
        recipe = run.recipe
        if round >= recipe.steps // recipe.local_steps:
            raise Refusal("recipe", "The run has no such round.")
        with self.data.within_budget(run.account, recipe.local_steps):
            expected = run.model.saved()
            if fault := why_unusable(state := messages.decode_tensors(message, expected), expected):
                raise Refusal("tensors", f"Of what was sent, {fault}.")
            run.model.restore(state)
            if run.account:
                # A row shifts the dropout masks of the rows after it, which whoever knew the seed could see.
                recipe = recipe.replace(seed=secrets.randbits(128))
            account = run.account and replace(run.account, attempt=uuid4().hex)
            self.must_stop = self.data.max_epsilon is not None
            upload = LocalClient(self.number, run.examples, account).train(run.model, recipe, round, state)
            self.must_stop = False
        self.rounds_trained += 1
        return upload

    def _spending(self, run: _AcceptedRun) -> PrivacySpending | None:
        if run.account is None:
            return None
        noise, rate, _ = run.account.event(0)
        total = self.data.ledger.total(run.account.budget.delta)
        return PrivacySpending(noise_multiplier=noise, sample_rate=rate, total_epsilon=total)
