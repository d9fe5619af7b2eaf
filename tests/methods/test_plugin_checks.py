"""`methods NAME --check` passes the examples and finds each kind of fault. The examples do as they claim."""

import ast
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import gluetune
from gluetune.conformance.bench import Bench
from gluetune.conformance.checks import Checks, Fault
from gluetune.extend import Part, Spec, register
from gluetune.methods import registry
from tests.docs.pages import PAGES
from tests.support import runs
from tests.support.parts import randomised
from tests.support.tiny import UNSEEN, build, scores_of, separable

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def no_plugins(monkeypatch):
    monkeypatch.setattr(registry, "_added", {})


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.name)
def test_an_example_is_short_and_imports_only_public_names(file):
    source = file.read_text("utf-8")
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    (ours,) = (node for node in imports if node.module.startswith("gluetune"))
    assert ours.module == "gluetune.extend" and {name.name for name in ours.names} <= {
        *gluetune.extend.__all__
    }
    assert len(source.splitlines()) < 40 and "import gluetune" not in source


def test_dora_has_the_logits_and_gradients_of_pefts(tiny):
    pytest.importorskip("peft")
    registry.load_plugins([str(EXAMPLES / "dora.py")])
    task, examples = separable()
    ours = randomised(build(tiny("bert"), task, "dora")[0], "dora")
    layer = ours.parts["dora"].edits[0]
    from peft import LoraConfig, get_peft_model

    base = torch.nn.Sequential(torch.nn.Linear(*layer.layer.shape))
    base[0].load_state_dict(layer.layer.module.state_dict())
    theirs = get_peft_model(base, LoraConfig(r=8, lora_alpha=8, use_dora=True, target_modules=["0"]))
    their_weights = [weight for weight in theirs.parameters() if weight.requires_grad]
    our_weights = [layer.a.weight, layer.b.weight, layer.magnitude]
    for their_weight, weight in zip(their_weights, our_weights, strict=True):
        their_weight.data.copy_(weight)
    x = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    found, expected = layer(base[0].base_layer, x, None), theirs(x)
    torch.testing.assert_close(found, expected)
    gradients = [
        torch.autograd.grad(y.square().sum(), w) for y, w in ((found, our_weights), (expected, their_weights))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    before = scores_of(ours, examples)
    assert ours.parts["dora"].merge(ours)
    torch.testing.assert_close(scores_of(ours, examples), before)


def test_dora_resumes_exactly_and_exports_its_answers(train, tmp_path):
    options = {
        "method": "dora",
        "plugin": EXAMPLES / "dora.py",
        "lr": 0.03,
        "checkpoint_every": 1,
        "resume": True,
    }
    with runs.after_step(3, runs.crash), pytest.raises(runs.Crash):
        train(**options)
    run = train(**options)
    assert run.resumed_from_step == 2
    runs.assert_same_weights(run, train(out="unbroken", **options))
    gluetune.export(run, format="transformers", out=tmp_path / "export")
    inputs = AutoTokenizer.from_pretrained(tmp_path / "export")(
        [row["text"] for row in UNSEEN], padding=True, return_tensors="pt"
    )
    logits = AutoModelForSequenceClassification.from_pretrained(tmp_path / "export")(**inputs).logits
    torch.testing.assert_close(
        logits.log_softmax(-1), runs.saved_probabilities(run).log(), rtol=1e-4, atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file", "skipped"),
    [("dora", "dora.py", []), ("muon", "muon.py", ["has an effect", "keeps rows apart in its loss"])],
)
def test_the_examples_pass(cli, home, name, file, skipped):
    status, result = cli("methods", name, "--plugin", EXAMPLES / file, "--check")
    assert (status, result["passed"]) == (0, True), result
    assert [each["check"] for each in result["checks"] if each["outcome"] == "skipped"] == skipped
    assert not list(home.iterdir())


@pytest.mark.slow
def test_the_manuals_example_passes():
    (page,) = (page for page in PAGES if page.name == "docs/extending.md")
    exec(next(block.text for block in page.blocks if block.file == "gains.py"), {})
    assert {each.outcome for each in gluetune.check_method("gains").checks} == {"passed"}


@pytest.mark.slow
def test_a_crash_is_reported_with_its_line(cli, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(
        "from gluetune.extend import Part, Spec, register\n"
        "class Mine(Part):\n"
        "    def term(self, model, run):\n"
        "        return run.logits\n"
        "register(Spec(name='mine', slot='term', build=Mine))"
    )
    status, result = cli("methods", "mine", "--plugin", plugin, "--check")
    assert (status, result["passed"]) == (1, False)
    assert result["checks"][0]["reason"].endswith(f"no attribute 'logits' ({plugin}, line 4)")


class Ascends(Part):
    def weigh(self, model, run):
        return -1.0


class Misspelt(Part):
    def loss_term(self, model, run):
        return run.scores.sum(-1)


class Unseeded(Part):
    def term(self, model, run):
        return run.scores[:, 0] * torch.rand(())


class Counts(Part):
    """Learns something that is neither a parameter nor a buffer."""

    steps = 0

    def after(self, model, clock, forget):
        self.steps += 1

    def adjust_logits(self, run):
        return run.scores + torch.tensor([0.5 * self.steps, 0])

    def state(self):
        return {}


class Centres(Part):
    def adjust_logits(self, run):
        return run.scores - 0.5 * run.scores.mean(0)


class Shifts(Part):
    """Has no weights, so that it seems to need no merge."""

    def adjust_logits(self, run):
        return run.scores + torch.tensor([1.0, 0])


@pytest.mark.parametrize(
    ("part", "check"),
    [
        pytest.param(Ascends, "learns", marks=pytest.mark.slow),
        (Misspelt, "has an effect"),
        (Unseeded, "repeats with its seed"),
        (Counts, "resumes exactly"),
        (Counts, "reloads"),
        (Centres, "predicts each row alone"),
        (Centres, "keeps rows apart in its loss"),
        (Shifts, "exports"),
    ],
)
def test_each_check_finds_its_fault(tmp_path, part, check):
    register(Spec(name="mine", slot="part", build=part))
    with pytest.raises(Fault):
        dict(Checks(Bench(tmp_path, "mine", {})).every())[check]()
