"""What a site does with requests that the coordinator's own gluetune would never write."""

import math
from dataclasses import replace

import pytest
import torch

from gluetune import UsageError
from gluetune.backbones.pretrained import Pretrained
from gluetune.data.sources import open_dataset
from gluetune.methods import registry
from gluetune.privacy.accountant import calibrate
from gluetune.recipes.spec import Options, Spec
from gluetune.runs.record import PinnedModel
from gluetune.sites import messages, validation
from gluetune.sites.messages import Plan, Refusal, Reply, Request, TaskDeclaration
from gluetune.training.fedavg.clients import LocalClient
from tests.support.sites import CLASSES, OPTIONS, ROWS, make_site
from tests.support.tiny import build

DECLARED = {"classes": CLASSES}
PRIVATE = {"epsilon": 2.0}


class FakeCoordinator:
    def __init__(self, folder, **options):
        task = open_dataset(ROWS).task
        self.model, recipe = build(folder, task, clients=1, **OPTIONS | {"rounds": 2} | options)
        backbone = PinnedModel(id="./tiny", revision=Pretrained.find(folder).revision)
        self.plan = Plan(task=TaskDeclaration.of(task), recipe=recipe, backbone=backbone, sites=1)

    def change(self, **fields):
        self.plan = self.plan.model_copy(update=fields)
        return self

    def rewrite(self, **fields):
        return self.change(recipe=self.plan.recipe.model_copy(update=fields))

    def replace_slots(self, **slots):
        return self.rewrite(pieces=self.plan.recipe.pieces | slots)

    def ask(self, site, round=0, tensors=None):
        sent = None if round is None else tensors or self.model.saved()
        self.message = site.answer(messages.encode(Request(plan=self.plan, round=round), sent))
        return messages.decode_header(Reply, self.message)


@pytest.fixture
def model(tiny):
    return tiny("bert")


@pytest.fixture
def limited(model):
    return make_site(ROWS, model, table=DECLARED, max_epsilon=2.0)


def charged(site):
    return sum(event.steps for *_, event in site.data.ledger.charges())


def test_a_round_uploads_the_trained_tensors_and_nothing_else(model):
    coordinator = FakeCoordinator(model, method="ffa-lora")
    reply = coordinator.ask(make_site(ROWS, model))
    assert (reply.refusal, reply.rows, reply.spending) == (None, len(ROWS), None)
    assert reply.loss > 0
    uploaded = messages.decode_tensors(coordinator.message, coordinator.model.saved())
    assert uploaded.keys() == coordinator.model.trained().keys() < coordinator.model.saved().keys()


def test_a_limit_rules_out_work_without_privacy(model, limited):
    assert FakeCoordinator(model).ask(limited).refusal == "not_private"


def test_a_site_stops_at_its_limit_however_often_it_is_asked_or_restarted(model, limited):
    coordinator = FakeCoordinator(model, **PRIVATE)
    replies = [coordinator.ask(limited, round) for round in (None, 0, 0, 0)]
    assert [reply.refusal for reply in replies] == [None, None, None, "budget"]
    assert replies[2].loss is None
    assert 1.9 < replies[2].spending.total_epsilon <= 2
    assert (
        coordinator.ask(make_site(ROWS[::-1], model, table=DECLARED, max_epsilon=2.0), 1).refusal == "budget"
    )
    assert charged(limited) == 4
    grown = [*ROWS, ROWS[0] | {"text": "a row of this week"}]
    assert coordinator.ask(make_site(grown, model, table=DECLARED, max_epsilon=2.0), 1).refusal == "budget"


def test_a_site_with_a_limit_must_declare_its_classes():
    with pytest.raises(UsageError, match="Declare them with --classes"):
        make_site(ROWS, max_epsilon=2.0)


def test_a_site_sets_its_own_noise_for_its_own_rate(model, limited):
    coordinator = FakeCoordinator(model, **PRIVATE)
    coordinator.rewrite(privacy=coordinator.plan.recipe.privacy.model_copy(update={"noise_multiplier": 1e-9}))
    assert coordinator.ask(limited).refusal is None
    ((*_, event),) = limited.data.ledger.charges()
    assert event == (calibrate(2.0, 1e-5, 4 / 32, 4), 4 / 32, 2)


@pytest.mark.parametrize("delta", [1e-2, 0.9])
def test_a_loose_delta_does_not_stretch_the_limit(model, limited, delta):
    coordinator = FakeCoordinator(model, **PRIVATE)
    coordinator.rewrite(privacy=coordinator.plan.recipe.privacy.model_copy(update={"delta": delta}))
    assert (coordinator.ask(limited).refusal, charged(limited)) == ("budget", 0)


def test_a_private_round_uses_no_seed_that_the_coordinator_knows(model, limited, monkeypatch):
    seeds, train = [], LocalClient.train
    monkeypatch.setattr(LocalClient, "train", lambda *given: seeds.append(given[2].seed) or train(*given))
    coordinator = FakeCoordinator(model, **PRIVATE)
    coordinator.ask(limited), coordinator.ask(limited)
    assert len({coordinator.plan.recipe.seed, *seeds}) == 3


def _option(slot, name, **values):
    return lambda coordinator: coordinator.replace_slots(
        **{slot: {name: coordinator.plan.recipe.pieces[slot][name] | values}}
    )


@pytest.mark.parametrize(
    "tamper",
    [
        lambda coordinator: coordinator.replace_slots(feed={"shuffled": {}}),
        lambda coordinator: coordinator.replace_slots(
            step={"adamw": coordinator.plan.recipe.pieces["step"]["dp-sgd"]}
        ),
        lambda coordinator: coordinator.replace_slots(step={"mezo": {}}).rewrite(method="mezo+lora"),
        lambda coordinator: coordinator.replace_slots(feed={"shuffled": {}}).rewrite(method="lora+shuffled"),
        lambda coordinator: coordinator.replace_slots(term={"smart": {}}),
        lambda coordinator: coordinator.replace_slots(course={}),
        lambda coordinator: coordinator.replace_slots(part={"os.system": {}}),
        lambda coordinator: coordinator.rewrite(plugins=["method.py"]),
        lambda coordinator: coordinator.rewrite(steps=10**12),
        lambda coordinator: coordinator.rewrite(steps=3),
        lambda coordinator: coordinator.rewrite(local_steps=0),
        lambda coordinator: coordinator.rewrite(max_length=10**9),
        lambda coordinator: coordinator.rewrite(micro_batch_size=-1),
        _option("part", "lora", rank=10**9),
        _option("part", "lora", path="weights.bin"),
        _option("step", "dp-sgd", clip=1e-45),
        _option("step", "dp-sgd", clip=0),
    ],
)
def test_a_tampered_recipe_is_refused_before_any_step(model, limited, tamper):
    assert (tamper(FakeCoordinator(model, **PRIVATE)).ask(limited).refusal, charged(limited)) == ("recipe", 0)


def test_only_built_in_pieces_run_and_none_gets_free_text(model, monkeypatch):
    class Teaching(Options):
        teacher: str = ""

    spec = Spec(name="taught", slot="term", options=Teaching)
    recipe = FakeCoordinator(model).replace_slots(term={"taught": {}}).plan.recipe
    monkeypatch.setitem(registry._added, spec.name, spec)
    with pytest.raises(Refusal, match="only built-in"):
        validation.check_limits(recipe)
    monkeypatch.setitem(registry.BUILT_IN, spec.name, spec)
    validation.check_limits(recipe)
    recipe.pieces["term"]["taught"]["teacher"] = "../runs/other"
    with pytest.raises(Refusal, match=r"taught\.teacher"):
        validation.check_limits(recipe)


def test_a_model_is_on_the_hub_or_in_a_folder_that_the_operator_named(model, tiny, tmp_path, monkeypatch):
    coordinator, unrestricted = FakeCoordinator(model), make_site(ROWS)
    restricted, revision = make_site(ROWS, tiny("roberta")), coordinator.plan.backbone.revision
    (tmp_path / "owner").mkdir()
    (tmp_path / "owner" / "name").symlink_to(model)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Pretrained, "find", lambda *given: pytest.fail(f"{given} was looked up"))
    for site, name, pinned in [
        *((unrestricted, name, revision) for name in (model, "owner/name", "../name", "~/name", ".")),
        (unrestricted, "owner/other", "main"),
        (restricted, "owner/other", revision),
    ]:
        assert coordinator.change(backbone=PinnedModel(id=name, revision=pinned)).ask(site).refusal == "model"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensor: tensor[..., None],
        lambda tensor: tensor.double(),
        lambda tensor: tensor * math.nan,
        lambda _: torch.zeros(10**6),
    ],
)
def test_tensors_that_do_not_fit_are_refused(model, spoil):
    coordinator = FakeCoordinator(model)
    tensors, name = coordinator.model.saved(), min(coordinator.model.trained())
    reply = coordinator.ask(make_site(ROWS, model), tensors=tensors | {name: spoil(tensors[name])})
    assert reply.refusal == "tensors"


def test_messages_that_are_no_requests_get_a_refusal(model):
    site, plan = make_site(ROWS, model), FakeCoordinator(model).plan
    for message, refusal in {
        b"": "unreadable",
        b"\x80\x04K\x01.\n": "unreadable",
        b'{"format": 2}\n': "unreadable",
        b'{"file": "rows.csv"}\n': "unreadable",
        messages.encode(Request(plan=plan, round=0)) + b"\x80\x04K\x01.": "tensors",
        messages.encode(Request(plan=plan, round=2)): "recipe",
    }.items():
        assert messages.decode_header(Reply, site.answer(message)).refusal == refusal


def test_declared_classes_decide_a_refusal_and_the_rows_do_not(model):
    table, coordinator = {"classes": "great,terrible,rare"}, FakeCoordinator(model)
    with_rare = [*ROWS, {"text": "the film", "label": "rare"}]
    for rows in (ROWS, with_rare):
        assert coordinator.ask(make_site(rows, model, table=table)).refusal == "labels"
        assert b"rare" not in coordinator.message


def test_labels_are_matched_by_name_even_at_a_site_with_one_class(model):
    site = make_site([row | {"label": "TERRIBLE"} for row in ROWS], model)
    assert {row.label for row in site.data.examples_for(FakeCoordinator(model).plan.task)} == {"terrible"}


def test_a_failure_quotes_no_row_and_ends_a_site_with_a_limit(model, limited, monkeypatch):
    def fail(member, *_):
        raise ValueError(member.examples[0])

    monkeypatch.setattr(LocalClient, "train", fail)
    coordinator, free = FakeCoordinator(model, **PRIVATE), make_site(ROWS, model)
    for site in (free, limited):
        assert coordinator.ask(site).refusal == "failed"
        assert b"film" not in coordinator.message
    assert (free.must_stop, limited.must_stop) == (False, True)


def test_a_row_that_overflows_leaves_the_other_rows_alone(model):
    """Or else weights that were made for the purpose would let one row silence a private batch."""
    built, first = FakeCoordinator(model).model, open_dataset(ROWS).split("all").examples[0]
    rows = [replace(first, fields={"text": text}) for text in ("awful", "good", "a very good film")]
    embeddings = next(
        weight for name, weight in built.backbone.weights().items() if "word_embeddings" in name
    )
    token = built.backbone.tokenise("awful")[-1]
    with torch.no_grad():
        embeddings[token] = math.inf
        losses = built.loss(built.batch(built.readout.encode(rows), labelled=True), dropout=None)
    assert losses.isfinite().tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("policy", "code"), [({"delta": 1e-6}, "bad_option"), ({"max_epsilon": 1, "delta": 0.5}, "bad_delta")]
)
def test_a_limit_that_means_nothing_is_refused(policy, code):
    with pytest.raises(UsageError) as caught:
        make_site(ROWS, table=DECLARED, **policy)
    assert caught.value.code == code
