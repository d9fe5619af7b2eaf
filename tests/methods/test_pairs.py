"""Every pair of methods trains two steps, or is refused by name before a model loads.

A seeded sample runs by default, and `pytest -m grid` runs the rest.
"""

import random
import re
from itertools import combinations
from unittest.mock import patch

import pytest

import gluetune
from gluetune.backbones.pretrained import Pretrained
from gluetune.core.model import Model
from gluetune.methods import compose, registry
from gluetune.recipes.resolve import traits
from gluetune.recipes.stages import StagedOptions
from tests.methods.rows import METHODS
from tests.support import runs
from tests.support.staged import write_task

PAIRS = list(combinations([name for name, spec in registry.BUILT_IN.items() if spec.slot != "backbone"], 2))
SAMPLE = {*random.Random(0).sample(PAIRS, 40), ("layer-cut", "quick"), ("quick", "lexicon")}


def _row(name):
    return METHODS.get(name, (None, {}))[1]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("sources"), "meals", labels=("great", "terrible"))


@pytest.fixture
def arguments(pair, tiny, reviews, remarks, source, teacher):
    """All that either method asks for, so that a refusal is a clash and not something left out."""
    specs = compose.with_included(map(registry.find, pair))
    needs = {trait for spec in specs for trait in spec.needs}
    options = {spec.name: dict(_row(spec.name).get("options", {}).get(spec.name, {})) for spec in specs}
    for values in options.values():
        values.pop("source_steps", None)  # A stage then takes as few steps as the run.
    for name in filter(lambda name: "paraphraser" in _row(name), options):
        options[name]["paraphraser"] = tiny("t5")
    given = {
        "task": (reviews, remarks) if "several_tasks" in needs else reviews,
        "method": "+".join(pair),
        "options": {name: values for name, values in options.items() if values},
    }
    staged = any(spec.stages and issubclass(spec.options, StagedOptions) for spec in specs)
    secret = needs & {"budget", "clients"}  # No stage may then learn from the task's rows.
    if any("source" in _row(name) for name in pair) or (staged and secret):
        given["source"] = source
    checkpoint = {"labels": _row("efl")["labels"]} if "nli" in needs else {}
    if "words" in needs:
        given["family"] = next(filter(registry.small_model, (spec.model for spec in specs)), "cnn")
    elif "own_backbone" in traits(specs):
        given["model"] = None
    else:
        given["model"] = tiny("bert", **checkpoint)
    if "teacher" in needs:
        # A student that is cut from its teacher must pool as it does, and a solved head pools by the mean.
        given["teacher"] = teacher(
            "bert", "full+probe" if "solves" in traits(specs) else "full", **checkpoint
        )
    if "budget" in needs:
        given |= {"epsilon": 8, "classes": ["great", "terrible"]}
    if "clients" in needs:
        given["simulate_clients"] = 2
    return given


def _takes_steps(pair):
    try:
        return compose.step_of(compose.completed([*map(registry.find, pair)])).steps != 0
    except gluetune.UsageError:
        return True


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(pair, id="+".join(pair), marks=() if pair in SAMPLE else pytest.mark.grid)
        for pair in PAIRS
    ],
)
def test_pair_trains_or_is_refused_by_name(pair, arguments, train, record_property):
    steps = arguments["steps"] = 2 if _takes_steps(pair) else None
    with (
        patch.object(
            Pretrained, "load_hf_model", autospec=True, side_effect=Pretrained.load_hf_model
        ) as loaded,
        patch.object(Model, "__init__", autospec=True, side_effect=Model.__init__) as assembled,
    ):
        try:
            run = train(**arguments)
        except gluetune.UsageError as refusal:
            record_property("refusal", refusal.message)
            assert not (loaded.called or assembled.called), refusal.message
            names = {*pair, "dp-sgd"} if "epsilon" in arguments else set(pair)
            assert names & set(re.findall(r"[\w-]+", refusal.message)), refusal.message
            return
    assert max((line["step"] for line in runs.lines(run.path / "log.jsonl")), default=None) == steps
    assert runs.saved_probabilities(run).isfinite().all()
