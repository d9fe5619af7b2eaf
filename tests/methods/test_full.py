import pytest

from gluetune.recipes.arguments import Runtime
from gluetune.runs.folder import RunFolder
from gluetune.training.saved import load_run
from tests.support.parts import moved_by_a_step
from tests.support.tiny import build, separable

TASK, EXAMPLES = separable()


def test_a_step_reaches_the_embeddings_and_the_first_query(tiny):
    moved = moved_by_a_step(
        *build(tiny("bert"), TASK, lr=1e-3, options={"adamw": {"weight_decay": 0}}), EXAMPLES
    )
    names = ("embeddings.word_embeddings.weight", "encoder.layer.0.attention.self.query.weight")
    assert {f"backbone.{name}" for name in names} <= moved


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_tied_weights_count_once_and_stay_tied(train, family):
    run = train(family=family, method="full+prompted", steps=1, lr=1e-2)
    folder = RunFolder(run.path)
    hf_model = load_run(folder, folder.read(), Runtime(device="cpu"))[0].backbone.hf_model
    assert hf_model.get_output_embeddings().weight is hf_model.get_input_embeddings().weight
    assert run.cost.trained_values == hf_model.num_parameters()
