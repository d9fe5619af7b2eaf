"""Converting a model's feed-forward networks into mixtures of experts, and reporting how they were used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from gluetune.backbones.feed_forward import FeedForward
from gluetune.core.forward import Clock, Pass, Site
from gluetune.core.interfaces import Findings, Lesson, Part
from gluetune.core.model import Model
from gluetune.core.projection import Projection
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.methods.experts.layer import ExpertLayer, FullExpert, LoraExpert
from gluetune.methods.experts.options import ExpertOptions
from gluetune.methods.experts.router import Router
from gluetune.methods.peft import LoraOptions
from gluetune.methods.peft.lora import Lora
from gluetune.methods.survey import survey
from gluetune.runs.record import Json

#: A router has collapsed if one expert gets more than this fraction of all routing weight.
_COLLAPSE = 0.9


class Experts(Part):
    """Turns chosen blocks into mixtures of experts, each of which starts as the block's feed-forward network.

    This is the recipe of Qiu et al. (2024). The methods that use it differ only in their routers.
    """

    options: ExpertOptions

    def __init__(self, options: ExpertOptions, router: Callable[[ExpertOptions, int], Router]) -> None:
        super().__init__(options)
        self._router = router
        #: By the block's name, such as `10` or `decoder 4`.
        self.layers: dict[str, ExpertLayer] = {}
        self._dense: dict[str, FeedForward] = {}
        self._last_step: Json = {}
        self._usage: Json = {}

    def attach(self, model: Model) -> None:
        if not (sites := model.backbone.sites("ffn")):
            raise UsageError(
                "unsupported",
                "A mixture of experts copies a block's feed-forward network, and gluetune cannot reproduce "
                "this model's. Choose another --method or --model.",
            )
        depth = sum(site.stack == "main" for site in sites)
        for site in (Site("ffn", *block) for block in self.options.converted(depth)):
            name = str(site.layer) if site.stack == "main" else f"{site.stack} {site.layer}"
            dense = self._dense[name] = sites[site].module
            last = Projection(dense.layers["ffn_out"])
            router = self._router(self.options, last.shape[0])
            layer = self.layers[name] = ExpertLayer(router, self._experts(model, dense), last)
            self.add_module(f"{site.stack}_{site.layer}", layer)
            model.backbone.edit(site, layer)
            if site.layer == depth - 1:  # Or the router would learn from the few tokens that are read.
                model.backbone.skips_unread_tokens = False

    def _experts(self, model: Model, dense: FeedForward) -> Sequence[nn.Module]:
        """Return the experts for one block: full copies if its network was trainable, or else LoRA experts.

        They take over the training of that network, whose own weights or updates no longer affect the output.
        """
        slots, dropout = range(self.options.slots), self.options.dropout
        if all(parameter.requires_grad for parameter in dense.parameters()):
            dense.requires_grad_(False)
            return [FullExpert(dense, dropout) for _ in slots]
        if not isinstance(lora := model.parts.get("lora"), Lora):
            return [LoraExpert(dense, dropout, LoraOptions()) for _ in slots]
        experts = [LoraExpert(dense, dropout, lora.options) for _ in slots]
        updates = [update for expert in experts for update in expert.updates.values()]
        lora.delegate([*dense.layers.values()], updates)
        return experts

    @torch.no_grad()
    def prepare(self, model: Model, lesson: Lesson) -> None:
        """Copy the dense network into untrained experts again, since a warm start may have changed it."""
        weights = model.backbone.weights()
        altered = {weights[name] for name in model.backbone.altered}
        for name, layer in self.layers.items():
            copies = [expert for expert in layer.experts if isinstance(expert, FullExpert)]
            if all(copy.is_like(copies[0]) for copy in copies[1:]):  # Trained ones would differ.
                for copy in copies:
                    for ours, theirs in zip(copy.parameters(), self._dense[name].parameters(), strict=True):
                        if theirs in altered:
                            ours.copy_(theirs)

    def term(self, model: Model, run: Pass) -> Tensor | float:
        reached = ((layer, totals) for layer in self.layers.values() if (totals := layer.totals([run])))
        return self.options.auxiliary * sum(layer.router.loss(totals) for layer, totals in reached)

    def after(self, model: Model, clock: Clock, forget: Callable[[nn.Parameter], None]) -> None:
        self._last_step = {name: layer.after(clock, forget) for name, layer in self.layers.items()}

    def log_metrics(self) -> Json:
        return {"experts": self._last_step} if self._last_step else {}

    @contextmanager
    def predicting(self) -> Iterator[None]:
        with ExitStack() as context:
            for layer in self.layers.values():
                context.enter_context(layer.router.predicting())
            yield

    @torch.no_grad()
    def finish(self, model: Model, lesson: Lesson) -> None:
        """Measure how the final model routes a sample of the training rows."""
        runs = list(survey(model, lesson.rows.examples))
        self._usage = {
            name: {
                "live": layer.router.live_slots(),
                "load": (totals["load"] / totals["tokens"]).tolist(),
                "weight": (totals["weight"] / totals["weight"].sum()).tolist(),
            }
            for name, layer in self.layers.items()
            if (totals := layer.totals(runs)) and totals["load"].any()
        }

    def report(self, model: Model, findings: Findings) -> None:
        """Record each layer's use of its experts, and warn of a router that has collapsed onto one."""
        findings.figures["experts"] = self._usage
        for name, found in self._usage.items():
            if (largest := max(found["weight"])) > _COLLAPSE:
                message = (
                    f"The router of layer {name} has collapsed: expert {found['weight'].index(largest)} gets "
                    f"{largest:.0%} of the weight, so the others do next to nothing. "
                    "Try a lower --lr, another layer, or a router whose loss balances the load."
                )
                findings.warnings.append(Notice("router_collapse", message))

    def state(self) -> dict[str, Tensor]:
        """Return the routers' non-persistent buffers, which a checkpoint needs and the saved run does not."""
        saved = self.state_dict()
        return {name: buffer for name, buffer in self.named_buffers() if name not in saved}
