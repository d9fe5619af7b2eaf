"""MixDA (Diao et al. 2023), as the paper has it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from gluetune.core.forward import Layer, Pass, Site, Where
from gluetune.core.interfaces import BatchSampler, Lesson, Part, Projection
from gluetune.core.model import Model
from gluetune.core.seeds import derive
from gluetune.errors import UsageError
from gluetune.methods.basic.shuffled import shuffled
from gluetune.methods.peft.bottleneck import Bottleneck, adapt_sublayers
from gluetune.methods.peft.sites import site_name
from gluetune.methods.transfer.options import DomainOptions, MixdaOptions
from gluetune.methods.transfer.sources import arrays
from gluetune.methods.transfer.weighing import Weighing
from gluetune.readouts.language_model import DRAW
from gluetune.recipes.spec import Options
from gluetune.tasks.task import Example

_REDUCTION = 16
_LAYERS, _OF_LAYERS = (7, 11), 24
_CODE_GATE_WIDTH, _CODE_GATE_DROPOUT = 768, 0.2
# The gate starts by favouring the pretrained layer, since a narrow adapter stands in for it only roughly.
_HEAD_START = 2.0


def redrawn(options: Options, examples: Sequence[Example], batch_size: int, seed: int) -> BatchSampler:
    feed = shuffled(options, examples, batch_size, seed)
    return lambda clock: [replace(row, tags={DRAW: str(derive(seed, clock.step))}) for row in feed(clock)]


def _adapted(model: Model, options: DomainOptions) -> dict[Site, Projection]:
    sites = {
        site.layer: (site, own)
        for site, own in model.backbone.sites("ffn_out").items()
        if site.stack == "main"
    }
    layers = options.layers or [layer * len(sites) // _OF_LAYERS for layer in _LAYERS]
    if max(layers) >= len(sites):
        raise UsageError(
            "bad_option",
            f"mixda.layers names block {max(layers)}, and this model's are 0 to {len(sites) - 1}.",
        )
    return dict(sites[layer] for layer in sorted(layers))


def _domain_adapter(projection: Projection) -> Bottleneck:
    width, inner = projection.weight.shape
    return Bottleneck(inner, max(1, inner // _REDUCTION), width, init="zero")


class Domain(Part):
    """`D = W_up GELU(W_down a)` replaces `F = W_o a`. The loss is `0.5 L_K + L_S`.

    L_K is the readout's, on a row's domain text, and L_S the mean of `(F − D)²` on its general text.
    The authors' code compares a tensor with itself there, and trains a gate in this stage too.
    """

    options: DomainOptions

    def attach(self, model: Model) -> None:
        self.adapters = nn.ModuleDict()
        for site, projection in _adapted(model, self.options).items():
            adapter = self.adapters[site_name(site)] = _domain_adapter(projection)
            model.backbone.edit(site, partial(self._stand_in, adapter))

    def _stand_in(self, adapter: nn.Module, inner: Layer, a: Tensor, where: Where) -> Tensor:
        domain = adapter(a)
        if not where.run.batch.labelled:  # In training, only general text goes without.
            where.note((self, "gaps"), (inner(a) - domain).float().square().mean(-1))
            where.note((self, "example"), where.example)
        return domain

    def term(self, model: Model, run: Pass) -> Tensor:
        """The readout's loss has been counted whole, so the surplus is taken off here."""
        return self.sampling_loss(model, run) + (self.options.knowledge - 1) * model.readout.loss(run)

    def sampling_loss(self, model: Model, run: Pass) -> Tensor:
        """[E], L_S."""
        general = [replace(row, fields={"text": row.fields["general"]}) for row in run.batch.examples]
        notes = model(model.batch(model.readout.encode(general)), dropout=run.dropout).notes
        gaps, example = torch.cat(notes[self, "gaps"]), torch.cat(notes[self, "example"])
        return gaps.new_zeros(len(general)).scatter_reduce(0, example, gaps, "mean", include_self=False)


class Mixture(nn.Module):
    """One layer's frozen domain adapters, and the gate that weighs them and the layer, token by token."""

    def __init__(self, projection: Projection, options: MixdaOptions) -> None:
        super().__init__()
        width, inner = projection.weight.shape
        choices = len(options.sources) + 1
        self.domains = nn.ModuleList(_domain_adapter(projection) for _ in options.sources)
        self.domains.requires_grad_(False)
        layers: list[nn.Module] = []
        if options.gate == "paper":
            last = nn.Linear(max(1, width // _REDUCTION), choices)
            layers = [nn.Linear(width, last.in_features), nn.ReLU(), last, nn.Sigmoid()]
        else:
            last = nn.Linear(_CODE_GATE_WIDTH, choices)
            for inputs in (inner, _CODE_GATE_WIDTH, _CODE_GATE_WIDTH):
                layers += [nn.Dropout(_CODE_GATE_DROPOUT), nn.Linear(inputs, _CODE_GATE_WIDTH), nn.ReLU()]
            layers += [nn.Dropout(_CODE_GATE_DROPOUT), last, nn.Softmax(-1)]
        last.bias.data = torch.tensor([-_HEAD_START] * len(options.sources) + [_HEAD_START])
        self.gate = nn.Sequential(*layers)

    def forward(self, stock: Tensor, a: Tensor, weights: Tensor) -> Tensor:
        outputs = torch.stack([*(domain(a) for domain in self.domains), stock], 1)
        return (weights[..., None].to(outputs.dtype) * outputs).sum(1)


class Mixda(Weighing):
    """`Σ w_k D_k + w_{K+1} F` in a few layers, and then a task adapter in every block.

    The authors' code has one w per row, from its last position, which in a decoder would leak later tokens.
    """

    options: MixdaOptions

    def attach(self, model: Model) -> None:
        self.mixtures = nn.ModuleDict()
        for site, projection in _adapted(model, self.options).items():
            mixture = self.mixtures[site_name(site)] = Mixture(projection, self.options)
            model.backbone.edit(site, partial(self._mix, mixture))
            if self.options.gate == "paper":
                model.backbone.edit(site._replace(kind="ffn_in"), partial(_read_attention, mixture))

        def task_adapter(width: int) -> Bottleneck:
            inner = self.options.width or max(1, width // _REDUCTION)
            return Bottleneck(width, inner, activation="swish", init="normal")

        self.adapters = adapt_sublayers(model, task_adapter, ["ffn_out"])

    def prepare(self, model: Model, lesson: Lesson) -> None:
        for domain, run in enumerate(lesson.sources):
            for name in self.mixtures:
                learned = arrays(run, f"mixda-domain.adapters.{name}.")
                adapter = self.mixtures.get_submodule(f"{name}.domains.{domain}")
                adapter.load_state_dict({key: torch.from_numpy(own) for key, own in learned.items()})

    def _mix(self, mixture: Mixture, inner: Layer, a: Tensor, where: Where) -> Tensor:
        (read,) = where.run.notes.pop(mixture) if self.options.gate == "paper" else [a]
        weights = mixture.gate(read)
        self.weighed(weights / weights.sum(-1, keepdim=True), where)
        return mixture(inner(a), a, weights)


def _read_attention(mixture: Mixture, inner: Layer, x: Tensor, where: Where) -> Tensor:
    """The attention sublayer's output is what the same block's feed-forward network is given."""
    where.run.notes[mixture] = [x]
    return inner(x)
