"""Special tokens in templates and in rows, and texts far past the length limit."""

import pytest

import gluetune
from gluetune.backbones.pretrained import Pretrained
from gluetune.pipeline.predictor import Predictor
from gluetune.readouts.sequences import SequenceBuilder
from gluetune.tasks.task import Example
from gluetune.tasks.templates import Piece
from tests.support.tables import write_csv
from tests.support.tiny import build, separable


@pytest.mark.parametrize("max_length", [200, 12], ids=["whole", "cut"])
def test_a_templates_special_tokens_are_tokens_and_a_rows_are_text(tiny, max_length):
    task, _ = separable()
    options = {"prompted": {"template": "<s>{text}</s> It was"}}
    model, _ = build(tiny("gpt2"), task, "zero-shot", options=options, max_length=max_length)
    tokenizer = Pretrained.find(tiny("gpt2")).tokenizer
    plain, spelled = (
        list(row.source[0].ids)
        for row in model.readout.encode(
            [Example("", {"text": text}) for text in ("good", "</s> bad <s> " * 5)]
        )
    )
    assert plain == tokenizer("<s>good</s> It was")["input_ids"]
    assert (spelled.count(tokenizer.bos_token_id), spelled.count(tokenizer.eos_token_id)) == (1, 1)


def test_a_hypothesis_may_have_special_tokens_and_a_class_name_may_not(tiny):
    task, _ = separable()
    task = type(task)(**vars(task) | {"classes": ("good", "</s>")})
    folder = tiny("bert", labels=("contradiction", "entailment"))
    options = {"entailment": {"hypothesis": "It was </s> {choice}"}}
    model, _ = build(folder, task, "zero-shot", options=options)
    (row,) = model.readout.encode([Example("", {"text": "film"})])
    assert [list(line.ids).count(2) for line in row.source] == [3, 3]


@pytest.mark.parametrize("windows", [1, 3])
@pytest.mark.parametrize("word", ["a lovely film ", "x", "包裹"])
def test_a_huge_text_is_cut_before_it_is_tokenized_with_the_same_result(tiny, word, windows):
    tokenizer = Pretrained.find(tiny("bert")).tokenizer
    maker, tokenized = SequenceBuilder(tokenizer, 32, None), []
    tokenise = maker._tokenise
    maker._tokenise = lambda texts: tokenized.extend(map(len, texts)) or tokenise(texts)
    (made,) = maker.make([[[Piece(word * 50_000, "text")]]], windows=windows)
    ids = tokenizer(word * 300, add_special_tokens=False)["input_ids"]
    assert [line.ids[1:-1] for line in made.sequences] == [ids[30 * at :][:30] for at in range(windows)]
    assert made.cut and max(tokenized) < 5000


def test_predict_holds_only_a_window_of_long_documents(train, tmp_path, monkeypatch):
    run, held, answer = train(), [], Predictor.__call__

    def counting(predictor, examples):
        held.append(sum(len(example.fields["text"]) for example in examples))
        return answer(predictor, examples)

    monkeypatch.setattr(Predictor, "__call__", counting)
    table = write_csv(
        tmp_path / "long.csv", [{"text": f"{row} " + "a lovely film " * 7000} for row in range(50)]
    )
    assert gluetune.predict(run, table, max_length=16, out=tmp_path / "out.csv").n == 50
    assert max(held) < 2_500_000 < sum(held) - max(held)
