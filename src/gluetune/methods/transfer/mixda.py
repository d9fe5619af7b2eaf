"""MixDA: mixture of domain adapters (Diao et al. 2023), following the paper and not its code.

The first stage, `mixda-domain`, learns a domain from unlabelled text. In a few blocks, an adapter
`D = W_up·GELU(W_down·a)` replaces the feed-forward output `F = W_o·a`. The loss is `0.5·L_K + L_S`: the
knowledge loss L_K is language modelling on the domain's text, and the sampling loss L_S is the mean of
`(F − D)²` on general text.

The second stage, `mixda`, freezes the domain adapters. A gate mixes them with the pretrained layer as
`Σ_k w_k·D_k + w_{K+1}·F`, and every block gains a task adapter.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from gluetune.core.forward import Layer, Pass, Site, Where
from gluetune.core.interfaces import BatchSampler, Lesson, Part
from gluetune.core.model import Model
from gluetune.core.projection import Projection
from gluetune.core.seeds import derive
from gluetune.errors import UsageError
from gluetune.methods.basic.samplers import shuffled
from gluetune.methods.peft.adapter import Bottleneck, adapt_sublayers
from gluetune.methods.peft.sites import site_name
from gluetune.methods.transfer import DomainOptions, MixdaOptions
from gluetune.methods.transfer.sources import ReportsSourceWeights, arrays, check_runs, source_names
from gluetune.readouts.language_model import DRAW
from gluetune.recipes.spec import Options
from gluetune.recipes.stages import Stage, StageRunner, Start
from gluetune.tasks.task import Example

_REDUCTION = 16
_PAPER_LAYERS, _PAPER_DEPTH = (7, 11), 24
_CODE_GATE_WIDTH, _CODE_GATE_DROPOUT = 768, 0.2
# The gate starts by favouring the pretrained layer, since a narrow adapter stands in for it only roughly.
_INITIAL_GATE_BIAS = 2.0


def redrawn(options: Options, examples: Sequence[Example], batch_size: int, seed: int) -> BatchSampler:
    """Return a shuffling sampler that tags each row with a new seed for its masking at every step."""
    sample = shuffled(options, examples, batch_size, seed)
    return lambda clock: [replace(row, tags={DRAW: str(derive(seed, clock.step))}) for row in sample(clock)]


def _adapted_layers(model: Model, options: DomainOptions) -> dict[Site, Projection]:
    """Return the feed-forward output layers that get a domain adapter, or refuse a block that is missing.

    Unless `layers` is given, they are at the same relative depths as the paper's blocks 7 and 11 of 24.
    """
    outputs = model.backbone.sites("ffn_out").items()
    sites = {site.layer: (site, projection) for site, projection in outputs if site.stack == "main"}
    layers = options.layers or [layer * len(sites) // _PAPER_DEPTH for layer in _PAPER_LAYERS]
    if max(layers) >= len(sites):
        raise UsageError(
            "bad_option",
            f"mixda.layers names block {max(layers)}, and this model's are 0 to {len(sites) - 1}. "
            "Choose among those.",
        )
    return dict(sites[layer] for layer in sorted(layers))


def _domain_adapter(projection: Projection) -> Bottleneck:
    width, inner = projection.shape
    return Bottleneck(inner, max(1, inner // _REDUCTION), width, init="zero")


class MixdaDomain(Part):
    """The first stage, which trains domain adapters in place of a few feed-forward output layers.

    The authors' code compares a tensor with itself in L_S, and also trains a gate in this stage.
    """

    options: DomainOptions

    def attach(self, model: Model) -> None:
        self.adapters = nn.ModuleDict()
        for site, projection in _adapted_layers(model, self.options).items():
            adapter = self.adapters[site_name(site)] = _domain_adapter(projection)
            model.backbone.edit(site, partial(self._replace_layer, adapter))

    def _replace_layer(self, adapter: nn.Module, inner: Layer, a: Tensor, where: Where) -> Tensor:
        """Return the adapter's output in place of the layer's, and on general text keep their difference."""
        domain = adapter(a)
        if not where.run.batch.labelled:  # In training, only the pass over general text has no labels.
            where.note((self, "errors"), (inner(a) - domain).float().square().mean(-1))
            where.note((self, "example"), where.example)
        return domain

    def term(self, model: Model, run: Pass) -> Tensor:
        """Return L_S, plus a correction that takes the weight of the readout's L_K from 1 to `knowledge`."""
        return self.sampling_loss(model, run) + (self.options.knowledge - 1) * model.readout.loss(run)

    def sampling_loss(self, model: Model, run: Pass) -> Tensor:
        """Run the model on each row's general text, and return the sampling loss L_S, `[examples]`."""
        general = [replace(row, fields={"text": row.fields["general"]}) for row in run.batch.examples]
        notes = model(model.batch(model.readout.encode(general)), dropout=run.dropout).notes
        errors, example = torch.cat(notes[self, "errors"]), torch.cat(notes[self, "example"])
        return errors.new_zeros(len(general)).scatter_reduce(0, example, errors, "mean", include_self=False)


class DomainMixture(nn.Module):
    """One layer's frozen domain adapters, and the gate that weighs them against the pretrained layer."""

    def __init__(self, projection: Projection, options: MixdaOptions) -> None:
        super().__init__()
        width, inner = projection.shape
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
        last.bias.data = torch.tensor([-_INITIAL_GATE_BIAS] * len(options.sources) + [_INITIAL_GATE_BIAS])
        self.gate = nn.Sequential(*layers)

    def forward(self, pretrained: Tensor, a: Tensor, weights: Tensor) -> Tensor:
        """Sum the adapters' outputs and `pretrained`, under `weights` of shape `[tokens, domains + 1]`."""
        outputs = torch.stack([*(domain(a) for domain in self.domains), pretrained], 1)
        return (weights[..., None].to(outputs.dtype) * outputs).sum(1)


class Mixda(ReportsSourceWeights):
    """The second stage, which trains the gates over the domain adapters, and a task adapter in every block.

    Each token has its own gate weights. The authors' code takes one set per example from its last position,
    which in a decoder would leak later tokens.
    """

    options: MixdaOptions

    def attach(self, model: Model) -> None:
        self.mixtures = nn.ModuleDict()
        for site, projection in _adapted_layers(model, self.options).items():
            mixture = self.mixtures[site_name(site)] = DomainMixture(projection, self.options)
            model.backbone.edit(site, partial(self._mix, mixture))
            if self.options.gate == "paper":
                model.backbone.edit(site._replace(kind="ffn_in"), partial(_keep_gate_input, mixture))

        def task_adapter(width: int) -> Bottleneck:
            inner = self.options.width or max(1, width // _REDUCTION)
            return Bottleneck(width, inner, activation="swish", init="normal")

        self.adapters = adapt_sublayers(model, task_adapter, ["ffn_out"])

    def prepare(self, model: Model, lesson: Lesson) -> None:
        """Load each domain's adapters from its `mixda-domain` run."""
        for domain, run in enumerate(lesson.sources):
            for name in self.mixtures:
                learned = arrays(run, f"mixda-domain.adapters.{name}.")
                adapter = self.mixtures.get_submodule(f"{name}.domains.{domain}")
                adapter.load_state_dict({key: torch.from_numpy(array) for key, array in learned.items()})

    def _mix(self, mixture: DomainMixture, inner: Layer, a: Tensor, where: Where) -> Tensor:
        """Return the gated mixture of the domain adapters and the pretrained layer."""
        (gate_input,) = where.run.notes.pop(mixture) if self.options.gate == "paper" else [a]
        weights = mixture.gate(gate_input)
        self.record_weights(weights / weights.sum(-1, keepdim=True), where)
        return mixture(inner(a), a, weights)


def _keep_gate_input(mixture: DomainMixture, inner: Layer, x: Tensor, where: Where) -> Tensor:
    """Keep the feed-forward network's input, which is the attention sublayer's output, for the gate."""
    where.run.notes[mixture] = [x]
    return inner(x)


def train_domains(options: MixdaOptions, runner: StageRunner) -> Start:
    """Train a `mixda-domain` stage on each domain: each --source, or else the task's own training text."""
    domains = runner.given or runner.targets
    general = runner.source(options.general) if options.general else None
    settings = options.model_dump(mode="json", include=set(DomainOptions.model_fields))
    check_runs(domains, ["mixda-domain"], layers=settings["layers"])
    stage = partial(Stage, "mixda-domain", options=settings, kind="text")
    stages = [domain if domain.run else stage([domain], general=general or domain) for domain in domains]
    return Start(runner.train(stages), source_names(domains))
