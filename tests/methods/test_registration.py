"""`register` refuses a malformed declaration, and completes that of an `OptimizerStep`."""

import pytest
import torch

import gluetune
from gluetune.extend import OptimizerStep, Options, Part, Rate, Router, Spec, Step, register
from gluetune.methods import registry


@pytest.fixture(autouse=True)
def no_plugins(monkeypatch):
    monkeypatch.setattr(registry, "_added", {})


class Sgd(OptimizerStep):
    def make_optimizer(self, param_groups):
        return torch.optim.SGD(param_groups)


class British(OptimizerStep):
    def make_optimiser(self, param_groups):
        return torch.optim.SGD(param_groups)


class Hiding(Sgd):
    def _peak(self):
        pass


class Idle(Step):
    def __call__(self, loss, batches, clock):
        pass


class ShortHook(Part):
    def term(self, run):
        pass


class NoOptions(Part):
    def __init__(self):
        pass


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "My_Method"}, "no valid method name"),
        ({"name": "lora"}, "built-in"),
        ({"slot": "loss"}, "Unknown slot"),
        ({"build": None}, "not left out"),
        ({"build": Part(None)}, "not an instance"),
        ({"build": "nowhere:Part"}, "cannot be imported"),
        ({"build": Sgd}, "the slot part needs a subclass of Part"),
        ({"build": Router}, "which Router is not"),
        ({"slot": "step"}, "subclass of Step or OptimizerStep"),
        ({"slot": "step", "build": British}, "British must define make_optimizer"),
        ({"slot": "step", "build": Hiding}, "Hiding._peak hides a method"),
        ({"slot": "step", "build": Idle}, "must declare has="),
        ({"build": ShortHook}, r"ShortHook.term must take \(self, model, run\)"),
        ({"build": NoOptions}, r"called with \(options\)"),
        ({"options": dict}, "subclass of gluetune.extend.Options"),
        ({"options": Options()}, "subclass of gluetune.extend.Options"),
        ({"has": "trains"}, r'has=\["trains"\]'),
        ({"needs": None}, "needs must be a collection"),
        ({"has": {"train"}}, "Did you mean trains"),
        ({"bars": {"compiled"}}, "bars must be a dictionary"),
        ({"rates": {"adamw": 1e-3}}, r"Rate\(1e-3\)"),
        ({"rates": {"adamw": Rate(-1)}}, "each Rate must be a number above 0"),
        ({"settings": {"adamw": {"clipping": 0}}}, "wrong setting.*clip"),
        ({"steps": -3}, "steps must be a whole number"),
        ({"stored_defaults": {"rank": 8}}, "rank, which is none of its options"),
        ({"check": lambda: 0}, r"check must be a function of \(options, config\)"),
        ({"slot": "term"}, "defines no hook"),
        ({"rate_factor": 0}, "above 0"),
        ({"needs": {"layers"}, "bars": {"layers": "no"}}, "both needs and bars layers"),
    ],
)
def test_a_malformed_declaration_is_refused(fields, message):
    with pytest.raises(gluetune.UsageError, match=message):
        register(Spec(**{"name": "mine", "slot": "part", "build": Part} | fields))
    assert not registry._added


def test_a_class_in_place_of_a_declaration_is_refused():
    with pytest.raises(gluetune.UsageError, match="register takes a Spec"):
        register(Sgd)


def test_an_optimizer_step_cannot_record_a_schedule_that_it_does_not_follow():
    def declare(default):
        class Loose(Options):
            schedule: str = default

        register(Spec(name="mine", slot="step", build=Sgd, options=Loose))

    with pytest.raises(gluetune.UsageError, match=r"mine.schedule is 'wsd'"):
        declare("wsd")
    declare("cosine")
    assert registry.find("mine").options().schedule == "cosine"
    with pytest.raises(ValueError, match="'linear', 'cosine' or 'constant'"):
        registry.find("mine").options(schedule="cosin")


def test_an_optimizer_step_gets_the_usual_options_beside_its_own():
    class SgdOptions(Options):
        weight_decay: float = 0.5
        momentum: float = 0.9
        """Its own."""

    register(Spec(name="mine", slot="step", build=Sgd, options=SgdOptions, rates={"full": Rate(0.1)}))
    options = gluetune.list_methods("mine")[0]["options"]
    defaults = {"weight_decay": 0.5, "warmup": 0.06, "schedule": "linear", "clip": 1.0, "momentum": 0.9}
    assert {key: option["default"] for key, option in options.items()} == defaults
    assert options["momentum"]["description"] == "Its own." and options["warmup"]["description"]


@pytest.mark.parametrize("fields", [{"rates": {"adam": Rate(1e-3)}}, {"settings": {"adam": {"clip": 0}}}])
def test_a_name_that_no_method_has_is_pointed_out(fields, capsys):
    register(Spec(name="sound", slot="part", build=Part, rates={"adamw": Rate(1e-3)}))
    assert not capsys.readouterr().err
    register(Spec(name="mine", slot="part", build=Part, **fields))
    assert "Did you mean adamw" in capsys.readouterr().err
