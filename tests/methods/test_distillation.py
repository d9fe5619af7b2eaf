import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import gluetune
from gluetune.core.forward import Clock, Site
from gluetune.methods.distillation import kept_blocks
from gluetune.methods.distillation.distill import augmented_copies
from gluetune.methods.distillation.tinybert import matched_depths
from gluetune.pipeline.cache import result_files
from gluetune.pipeline.stages.teachers import Teacher, Teachers
from gluetune.recipes.arguments import TrainArguments
from gluetune.tasks.task import Prediction
from gluetune.training import strategies
from tests.support import runs
from tests.support.parts import moved_by_a_step
from tests.support.tables import messages
from tests.support.tiny import SEPARABLE, UNSEEN, batch_of, build, lesson_of, scores_of, separable

TASK, EXAMPLES = separable()
FLIPPED = [replace(row, label=other.label) for row, other in zip(EXAMPLES, EXAMPLES[::-1], strict=True)]


def taught(rows, chances=(0.9, 0.1)):
    answer = Prediction("great", probabilities=dict(zip(TASK.classes, chances, strict=True)))
    return [row.noting(taught=answer, labelled=True) for row in rows]


def student(folder, method, teacher="any", **options):
    model, recipe = build(folder, TASK, method, teacher=teacher, options=options, lr=1e-2)
    if teacher != "any":
        lesson = lesson_of(
            EXAMPLES, teacher=Teachers(TrainArguments(teacher=teacher, device="cpu"), [TASK]).model
        )
        for part in model.parts.values():
            part.prepare(model, lesson)
    return model, recipe


def loss_of(model, rows, **given):
    return model.loss(batch_of(model, rows), dropout=None, **given)


@pytest.fixture
def rows_trained_on():
    seen, through = [], strategies.SingleProcess.through

    def watched(course, clocks):
        seen[:] = course.examples
        return through(course, clocks)

    with patch.object(strategies.SingleProcess, "through", watched):
        yield seen


def test_the_soft_loss_is_the_kl_at_the_temperature_times_its_square(tiny):
    model, _ = student(tiny("bert"), "distill", distill={"hard": 0, "soft": 1, "temperature": 3})
    scores, target = model(batch_of(model, EXAMPLES)).scores, (torch.tensor([0.9, 0.1]).log() / 3).softmax(0)
    expected = 9 * (target * (target.log() - (scores / 3).log_softmax(-1))).sum(-1)
    torch.testing.assert_close(loss_of(model, taught(EXAMPLES)), expected)
    agreed = taught(EXAMPLES[:1], scores[0].softmax(0).tolist())
    assert loss_of(model, agreed).item() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(("loss", "feels_a_shift"), [("logits", True), ("kl", False)])
def test_only_the_loss_on_logits_feels_a_shift_and_neither_reads_labels(tiny, loss, feels_a_shift):
    model, _ = student(tiny("bert"), "distill", distill={"hard": 0, "loss": loss})
    before = loss_of(model, taught(EXAMPLES))
    assert torch.equal(before, loss_of(model, taught(FLIPPED)))
    model.readout.layer.bias.data += 2
    assert torch.allclose(before, loss_of(model, taught(EXAMPLES)), atol=1e-5) != feels_a_shift


def test_soft_targets_are_the_teachers_own_whatever_its_vocabulary_and_order(train, tiny, rows_trained_on):
    checkpoint = tiny("roberta", labels=("TERRIBLE", "GREAT"))
    run = train(family="cnn", method=None, teacher=checkpoint, precision="fp32")
    alone = gluetune.predict(checkpoint, [row["text"] for row in SEPARABLE], precision="fp32").rows
    for row, answer in zip(rows_trained_on, alone, strict=True):
        expected = {name.lower(): chance for name, chance in answer["probabilities"].items()}
        assert row.note("taught").probabilities == pytest.approx(expected)
    assert (run.method, run.protocol.teachers) == ("distill", [checkpoint])


def test_the_teacher_runs_once_for_all_epochs_and_seeds(train, teacher):
    with patch.object(Teacher, "predictor", autospec=True, side_effect=Teacher.predictor) as asked:
        for seed in (0, 1):
            train(method="distill", teacher=teacher(), epochs=2, seed=seed, overwrite=True)
    assert asked.call_count == 1


def test_unlabelled_text_and_copies_learn_from_the_teacher_alone(train, teacher, tmp_path, rows_trained_on):
    (pool := tmp_path / "pool.csv").write_text("text\na superb trip\nGood  good¶\n", encoding="utf-8")
    train(method="distill", teacher=teacher(), options={"distill": {"unlabelled": str(pool), "copies": 3}})
    further = [row for row in rows_trained_on if not row.note("labelled")]
    assert len(further) == len(rows_trained_on) - 8 > 3
    # The other text is a scored row's.
    assert [row.fields["text"] for row in further if row.id.startswith("unlabelled")] == ["a superb trip"]


def test_unlabelled_text_goes_to_the_task_that_has_a_teacher(
    train, teacher, reviews, remarks, tmp_path, rows_trained_on
):
    (pool := tmp_path / "pool.csv").write_text("text\na superb trip\n")
    train((remarks, reviews), method="distill", teacher=teacher(), options={"distill.unlabelled": str(pool)})
    assert [row.task for row in rows_trained_on if row.id.startswith("unlabelled")] == ["reviews"]


def test_unlabelled_rows_without_the_tasks_choices_are_refused(train, made_up_data):
    record = {"task": "superglue/record", "data_dir": made_up_data, "steps": 0}
    first = train(out="teacher", **record)
    with pytest.raises(gluetune.UsageError, match="not shaped like those of superglue/record"):
        train(method="distill", teacher=first, options={"distill.unlabelled": "glue/rte"}, **record)


def test_teachers_with_the_same_weights_do_not_share_their_answers(train, tiny, tmp_path):
    def chances(teacher):
        answers = Teachers(TrainArguments(teacher=teacher, precision="fp32"), [TASK]).answers(EXAMPLES)
        return torch.tensor([answer.probabilities["great"] for answer in answers])

    prompted = [
        train(method="zero-shot", out=words, validation=0, options={"prompted.words": words})
        for words in ("good,bad", "bad,good")
    ]
    torch.testing.assert_close(*(runs.weights(run) for run in prompted))
    renamed = [tiny("bert", labels=labels) for labels in (TASK.classes, TASK.classes[::-1])]
    for first, second in (prompted, renamed):
        assert not torch.allclose(chances(first), chances(second))


def test_copies_are_new_seeded_and_never_empty():
    copies = augmented_copies(EXAMPLES, 20, 0)
    texts = [row.fields["text"] for row in copies]
    assert copies == augmented_copies(EXAMPLES, 20, 0) != augmented_copies(EXAMPLES, 20, 1)
    assert all(texts) and len({*texts, *(row["text"] for row in SEPARABLE)}) == len(texts) + 8


@pytest.mark.parametrize(
    "labels", [lambda at: at / 2, lambda at: ["a", "b"][: 1 + at % 2]], ids=["number", "several"]
)
def test_other_kinds_of_answer_are_distilled(train, tmp_path, labels):
    (task := tmp_path / "rows").mkdir()
    for split in ("train", "validation"):
        rows = [
            {"text": row["text"], "label": labels(at)}
            for at, row in enumerate(SEPARABLE if split == "train" else UNSEEN)
        ] * 2
        (task / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first = train(task, out="teacher", steps=30, lr=3e-3, batch_size=16)
    second = train(
        task,
        "swem",
        method="distill",
        teacher=first,
        steps=60,
        lr=2e-2,
        batch_size=16,
        options={"distill": {"hard": 0}},
    )
    assert second.score > first.score - 15 > 60


def test_what_cannot_teach_is_refused_before_training(train, tiny, teacher, tmp_path):
    faults = [
        (
            {"teacher": tiny("bert", labels=("spam", "ham"))},
            "cannot teach reviews. The model answers spam, ham",
        ),
        ({"teacher": tiny("bert", labels=("LABEL_0", "LABEL_1"))}, "invert them. If .* under id2label"),
        ({"teacher": None}, "distill needs a teacher"),
        ({"family": "cnn", "source": teacher()}, "learns from no sources"),
        ({"method": "layer-cut", "init_from": teacher()}, "Drop --init-from"),
        ({"method": "layer-cut", "options": {"head.pooling": "mean"}}, "another head.pooling"),
        ({"method": "lora"}, "no use for --teacher"),
        (
            {"method": "tinybert", "teacher": teacher(num_attention_heads=2)},
            "another number of attention heads",
        ),
        ({"method": "layer-cut", "family": "roberta"}, "Drop --model"),
        ({"method": "layer-cut", "options": {"layer-cut.layers": 3}}, "the teacher has 2 blocks"),
        ({"epsilon": 3, "classes": "great,terrible"}, "dp-sgd cannot be combined with distill"),
    ]
    for options, message in faults:
        with pytest.raises(gluetune.UsageError, match=message):
            train(**{"method": "distill", "teacher": teacher()} | options)
        assert not (tmp_path / "run").exists() and not result_files()  # The teacher has not answered.


def test_rows_that_the_teacher_learned_are_not_scored(train, tmp_path):
    def leak(teacher):
        return train(rows, method="distill", teacher=teacher, steps=1, overwrite=True, data_seed=1).leak

    rows = messages(60)
    alike, other = (train(rows, out=f"teacher{seed}", data_seed=seed) for seed in (1, 2))
    assert leak(alike) == 0 < leak(other) == leak(gluetune.ensemble(alike, other, out=tmp_path / "both"))


def test_the_layers_that_are_matched_and_kept():
    assert matched_depths(4, 12) == [0, 3, 6, 9, 12]
    assert (kept_blocks(12, None), kept_blocks(2, None), kept_blocks(6, 2)) == (
        [0, 2, 4, 7, 9, 11],
        [0],
        [0, 5],
    )


def test_tinybert_first_matches_raw_scores_and_states_and_never_reads_labels(tiny, teacher):
    model, _ = student(tiny("bert", hidden_size=16), "tinybert", teacher(num_hidden_layers=4))

    def lifted(inner, scores, where):  # Softmax would not notice.
        return inner(scores + 5 * (torch.arange(len(scores)) < where.sequences.lengths[0])[:, None])

    for step, head_learns in ((0, False), (5, True)):
        with model.at(Clock(step, 10)):
            loss = loss_of(model, taught(EXAMPLES))
            assert torch.equal(loss, loss_of(model, taught(FLIPPED)))
            shifted = loss_of(model, taught(EXAMPLES), edits={Site("scores", 0): lifted})
        loss.sum().backward()
        assert (model.readout.layer.weight.grad is not None) == head_learns
        assert torch.allclose(loss, shifted, atol=1e-5) == head_learns


def test_tinybert_spares_a_student_that_is_its_teacher_with_the_heads_in_another_order(tiny, teacher):
    def first_loss(**options):
        model, _ = build(tiny("bert"), TASK, "tinybert", teacher=teacher(), options={"tinybert": options})
        model.restore(runs.weights(teacher()))
        before = scores_of(model, EXAMPLES)
        for kind in ("query", "key", "value", "attention_out"):
            for projection in model.backbone.sites(kind).values():
                layer, rotates_inputs = projection.module, kind == "attention_out"
                layer.weight.data = layer.weight.data.roll(8, int(rotates_inputs))
                layer.bias.data = layer.bias.data.roll(0 if rotates_inputs else 8)
        torch.testing.assert_close(scores_of(model, EXAMPLES), before)
        teachers = Teachers(TrainArguments(teacher=teacher(), device="cpu"), [TASK])
        model.parts["tinybert"].prepare(model, lesson_of(taught(EXAMPLES), teacher=teachers.model))
        return loss_of(model, taught(EXAMPLES)).mean()

    assert first_loss() < 0.01
    assert first_loss(align=False) > 1


def test_a_tinybert_run_from_before_align_resumes_without_it(train, teacher, tmp_path):
    settings = {"method": "tinybert", "teacher": teacher(), "steps": 6, "checkpoint_every": 1}
    unaligned = {"options": {"tinybert.align": False}}
    whole = train(out="whole", **settings, **unaligned)
    with runs.after_step(2, runs.crash), pytest.raises(runs.Crash):
        train(**settings, **unaligned)
    record = json.loads((file := tmp_path / "run" / "run.json").read_text())
    del record["recipe"]["pieces"]["term"]["tinybert"]["align"]
    file.write_text(json.dumps(record))
    runs.assert_same_weights(train(**settings, **unaligned, resume=True), whole)


def test_a_cut_student_starts_as_its_teachers_layers_and_leaves_the_teacher_alone(tiny, teacher):
    run = teacher(num_hidden_layers=4)
    model, recipe = student(tiny("bert", num_hidden_layers=4), "layer-cut", run)
    theirs, ours = runs.weights(run), model.saved()
    assert not any(".layer.2." in name for name in ours)
    for name, weight in ours.items():
        assert torch.equal(weight, theirs[name.replace(".layer.1.", ".layer.3.")]) or "answer" in name
    (live,) = model.parts["state-cosine"]._teacher
    assert moved_by_a_step(model, recipe, taught(EXAMPLES))
    assert all(torch.equal(weight, theirs[name]) for name, weight in live.saved().items())


@pytest.mark.parametrize(("factor", "cost"), [(2, 0), (-1, 2)])
def test_the_cosine_term_ignores_length(tiny, teacher, factor, cost):
    model, _ = student(tiny("bert"), "layer-cut", teacher(), **{"layer-cut": {"layers": 2}})
    for parameter in model.backbone.norms()[-1].parameters():
        parameter.data *= factor
    term = model.parts["state-cosine"].term(model, model(batch_of(model, EXAMPLES)))
    torch.testing.assert_close(term, torch.full([8], float(cost)))


def test_a_student_cut_from_a_checkpoint_exports_with_fewer_blocks(train, tiny, tmp_path):
    checkpoint = tiny("distilbert", labels=("terrible", "great"), num_hidden_layers=4)
    run = train(method="layer-cut", teacher=checkpoint, model=None)
    assert gluetune.export(run, format="transformers", out=tmp_path / "export").agreement == 100
    assert json.loads((tmp_path / "export" / "config.json").read_text())["n_layers"] == 2


def test_a_cut_student_is_no_start_for_the_whole_model(train, teacher):
    cut = train(method="layer-cut", teacher=teacher(), out="cut", steps=1)
    with pytest.raises(gluetune.UsageError, match="has fewer blocks than the model that it was cut from"):
        train(init_from=cut)


def test_a_cut_keeps_the_edits_of_a_quantiser(tiny):
    cut, rounded = (student(tiny("bert"), method)[0] for method in ("layer-cut", "layer-cut+int8-vectorwise"))
    assert not torch.equal(scores_of(cut, EXAMPLES), scores_of(rounded, EXAMPLES))
