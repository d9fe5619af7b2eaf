"""Converting a model's blocks into experts, and saying how they were used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from gluetune.backbones.feed_forward import FeedForward
from gluetune.core.forward import Clock, Pass, Site
from gluetune.core.interfaces import Findings, Lesson, Part, Projection
from gluetune.core.model import Model
from gluetune.messages import Notice
from gluetune.methods.experts.kinds import Copy, LowRank
from gluetune.methods.experts.layer import ExpertLayer
from gluetune.methods.experts.options import ExpertOptions
from gluetune.methods.experts.router import Router
from gluetune.methods.peft import LoraOptions
from gluetune.methods.peft.lora import Lora
from gluetune.methods.survey import survey
from gluetune.runs.record import Json

#: The share of all routing weight past which one expert does the layer's work alone.
_COLLAPSE = 0.9


class Experts(Part):
    """The recipe of Qiu et al. (2024): every expert starts as the block's whole feed-forward network."""

    options: ExpertOptions

    def __init__(self, options: ExpertOptions, router: Callable[[ExpertOptions, int], Router]) -> None:
        super().__init__(options)
        self._router = router
        #: By block, as `10` or `decoder 4`.
        self.layers: dict[str, ExpertLayer] = {}
        self._dense: dict[str, FeedForward] = {}
        self._last_step: Json = {}
        self._survey: Json = {}

    def attach(self, model: Model) -> None:
        sites = model.backbone.sites("ffn")
        depth = sum(site.stack == "main" for site in sites)
        for site in (Site("ffn", *block) for block in self.options.converted(depth)):
            name = str(site.layer) if site.stack == "main" else f"{site.stack} {site.layer}"
            dense = self._dense[name] = sites[site].module
            last = Projection(dense.layers["ffn_out"])
            router = self._router(self.options, len(last.weight))
            layer = self.layers[name] = ExpertLayer(router, self._experts(model, dense), last)
            self.add_module(f"{site.stack}_{site.layer}", layer)
            model.backbone.edit(site, layer)
            if site.layer == depth - 1:  # Or the router would learn from the few tokens that are read.
                model.backbone.skips_unread_tokens = False

    def _experts(self, model: Model, dense: FeedForward) -> Sequence[nn.Module]:
        """They take over whatever training the network had, which would now reach nothing."""
        slots, dropout = range(self.options.slots), self.options.dropout
        if all(parameter.requires_grad for parameter in dense.parameters()):
            dense.requires_grad_(False)
            return [Copy(dense, dropout) for _ in slots]
        if not isinstance(lora := model.parts.get("lora"), Lora):
            return [LowRank(dense, dropout, LoraOptions()) for _ in slots]
        experts = [LowRank(dense, dropout, lora.options) for _ in slots]
        lora.set_example_index(
            [*dense.layers.values()], (own for each in experts for own in each.updates.values())
        )
        return experts

    @torch.no_grad()
    def prepare(self, model: Model, lesson: Lesson) -> None:
        """A warm start from a dense run changed the network after it was copied, so copy it again."""
        weights = model.backbone.weights()
        altered = {weights[name] for name in model.backbone.altered}
        for name, layer in self.layers.items():
            copies = [expert for expert in layer.experts if isinstance(expert, Copy)]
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
        """See how the model that is kept routes a sample of the training rows."""
        runs = list(survey(model, lesson.rows.examples))
        self._survey = {
            name: {
                "live": layer.router.live_slots(),
                "load": (totals["load"] / totals["tokens"]).tolist(),
                "weight": (totals["weight"] / totals["weight"].sum()).tolist(),
            }
            for name, layer in self.layers.items()
            if (totals := layer.totals(runs)) and totals["load"].any()
        }

    def report(self, model: Model, findings: Findings) -> None:
        findings.figures["experts"] = self._survey
        for name, found in self._survey.items():
            if (share := max(found["weight"])) > _COLLAPSE:
                message = (
                    f"The router of layer {name} has collapsed: expert {found['weight'].index(share)} gets "
                    f"{share:.0%} of the weight, so the others do next to nothing. "
                    "Try a lower --lr, another layer, or a router whose loss balances the load."
                )
                findings.warnings.append(Notice("router_collapse", message))

    def state(self) -> dict[str, Tensor]:
        saved = self.state_dict()
        return {name: buffer for name, buffer in self.named_buffers() if name not in saved}
