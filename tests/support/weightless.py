"""Full-size models that have shapes and no values, for counting what a method trains."""

from types import SimpleNamespace

import torch

from gluetune.backbones.pretrained import backbone_of
from gluetune.core.model import Model
from gluetune.methods import registry
from gluetune.readouts.head import Head
from gluetune.readouts.options import HeadOptions, PromptedOptions
from gluetune.readouts.prompted import prompted
from tests.support.tiny import AUTO_CLASSES, _tokenizer, separable


def weightless(config, part, *, head="all", **options):
    """`part` on a model of `config`. T5 answers in words; any other gets a head, of which `head` trains."""
    task, _ = separable()
    top = "seq2seq" if config.is_encoder_decoder else "classifier"
    tokenizer = _tokenizer(config.model_type)
    pretrained = SimpleNamespace(tokenizer=tokenizer, labels=(), language_model=top)
    spec = registry.find(part)
    with torch.device("meta"):
        stock = AUTO_CLASSES[top].from_config(config)
        new = {name for name, _ in stock.named_parameters() if name.startswith("classifier.")}
        backbone = backbone_of(stock, tokenizer, top, new)
        if top == "seq2seq":
            readout = prompted(PromptedOptions(), task, pretrained, 512)
        else:
            readout = Head(HeadOptions(trains=head), task, pretrained, 512)
        readout.attach(backbone)
        model = Model(backbone, readout)
        model.attach(part, spec.make(spec.options(**options)))
    return model
