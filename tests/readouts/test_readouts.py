import math
from dataclasses import replace

import pytest
import tokenizers
import torch
import transformers

import gluetune
from gluetune.data.benchmarks import open_benchmark
from gluetune.readouts.answers import NumberInWords, OneOf
from gluetune.readouts.sequences import SequenceBuilder
from gluetune.tasks.catalog import SUITES, find
from gluetune.tasks.task import Example
from gluetune.tasks.templates import render
from tests.support.tiny import batch_of, build, scores_of, separable

TASKS = [benchmark.name for suite in SUITES.values() for benchmark in suite.benchmarks]
WAYS = [
    ("bert", "lora"),
    ("bert", "lora+prompted"),
    ("gpt2", "lora"),
    ("gpt2", "lora+prompted"),
    ("t5", "lora"),
]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("family", "method"), WAYS)
def test_every_task_trains_and_scores_on_every_kind_of_model(train, made_up_data, task, family, method):
    options = {"family": family, "method": method, "data_dir": made_up_data, "steps": 1}
    if (task, family, method) == ("superglue/record", "bert", "lora+prompted"):
        with pytest.raises(gluetune.UsageError, match="head readout"):
            train(task, **options)
        return
    run = train(task, **options)
    assert run.n == 6 * len(run.splits) and run.partial and math.isfinite(run.score)


@pytest.mark.parametrize("name", [task for task in TASKS if task != "glue/stsb"])
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_model_that_prefers_the_right_words_gets_every_row_right(tiny, made_up_data, name, family):
    dataset = open_benchmark(find(name), made_up_data)
    model, _ = build(tiny(family), dataset.task, "zero-shot")
    prompt, tokenizer = model.readout.prompt, transformers.AutoTokenizer.from_pretrained(tiny(family))
    for example in dataset.split("train").examples[:4]:
        label = example.label[0] if isinstance(example.label, tuple) else example.label
        position = dataset.task.answers(example).index(label)
        fixed = len(prompt.answers) > 1
        pieces = render(prompt.answers[position * fixed], example, "" if fixed else example.choices[position])
        wanted = tokenizer("".join(piece.text for piece in pieces)).input_ids
        batch = batch_of(model, [example])
        lines = batch.target or batch.source
        logits = torch.zeros(len(lines.read), len(tokenizer))
        for row, token in enumerate(lines.read):
            written = row - (lines.sequence_index[lines.read] < lines.sequence_index[token]).sum()
            if lines.ids[token - written + 1 : token + 1].tolist() == wanted[:written] and written < len(
                wanted
            ):
                logits[row, wanted[written]] = 20
        (answer,) = model.readout.answer.predictions(model.readout(logits, batch), [example])
        assert answer.prediction == label


def test_candidates_of_one_and_three_equally_likely_tokens_tie(tiny):
    task, examples = separable()
    model, _ = build(tiny("gpt2"), task, "zero-shot", options={"prompted": {"words": "good,a very good"}})
    batch = batch_of(model, examples[:1])
    first, second = model.readout(torch.zeros(len(batch.source.read), 1000), batch)[0]
    assert len(batch.source.read) == 4 and first == pytest.approx(second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"words": "good,zyxw"}, "'zyxw' is 5 tokens"),
        ({"words": "good,good"}, "cannot be told"),
        ({"words": "good"}, "one word for each of: great, terrible"),
        ({"template": "{text} was"}, r"exactly one \[MASK\]"),
        ({"template": "{txet} [MASK]"}, "Did you mean text"),
    ],
)
def test_bad_prompts_are_refused(train, options, message):
    with pytest.raises(gluetune.UsageError, match=message):
        train(method="zero-shot", options={"prompted": options})


def lines_of(folder, max_length, template, windows=1, **fields):
    maker = SequenceBuilder(transformers.AutoTokenizer.from_pretrained(folder), max_length, "passage")
    (made,) = maker.make([[render(template, Example("0", fields))]], windows=windows)
    return [maker.tokenizer.decode(line.ids) for line in made.sequences], made.cut


def test_overlong_text_loses_the_end_of_the_cuttable_field_and_keeps_the_prompt(tiny):
    fields = {"passage": "the film was very dull", "question": "the meal was very good"}
    assert lines_of(tiny("bert"), 12, "{passage} {question} It was[MASK]", **fields) == (
        ["<s>the film the meal was very good It was<mask></s>"],
        True,
    )
    assert lines_of(tiny("bert"), 9, "{passage} {question} It was[MASK]", **fields)[0] == [
        "<s>the the meal was It was<mask></s>"
    ]
    with pytest.raises(gluetune.UsageError, match="leaves no room"):
        lines_of(tiny("bert"), 6, "{passage} {question} It was[MASK]", **fields)


def test_windows_cover_a_long_text_in_order(tiny):
    expected = ["<s>the film</s>", "<s> was very</s>", "<s> dull</s>"]
    assert lines_of(tiny("bert"), 4, "{passage}", 5, passage="the film was very dull") == (expected, False)
    assert lines_of(tiny("bert"), 4, "{passage}", 2, passage="the film was very dull") == (expected[:2], True)


def test_the_end_of_a_long_text_counts_only_when_it_is_read_in_chunks(tiny):
    task, _ = separable()
    texts = [Example(end, {"text": "the film " * 4 + end}) for end in ("good", "bad")]
    for chunks, differ in ((1, False), (4, True)):
        model, _ = build(tiny("bert"), task, "head", max_length=6, options={"head": {"chunks": chunks}})
        assert torch.allclose(*scores_of(model, texts)) != differ


def test_a_users_mask_token_is_not_the_blank(tiny):
    model, _ = build(tiny("bert"), separable()[0], "zero-shot")
    ((line,),) = (row.source for row in model.readout.encode([Example("0", {"text": "<mask> [MASK] good"})]))
    assert list(line.read) == [len(line.ids) - 3]


def test_either_of_two_gold_entities_satisfies_the_loss():
    answer = OneOf(find("record").task)
    example = Example("0", {}, ("a", "b"), choices=("a", "b", "c"))
    gold = answer.gold([example, example, replace(example, choices=("c", "a"))])
    losses = answer.loss(torch.tensor([[20.0, 0, 0], [0, 20, 0], [0, 0, -1e9]]), gold)
    torch.testing.assert_close(losses, torch.tensor([0, 0, math.log(2)]))


def test_a_number_in_words_is_their_mean_and_its_target_their_mix():
    answer = NumberInWords((0, 5), rounded=False)
    torch.testing.assert_close(answer.gold([Example("0", {}, 4.0)]), torch.tensor([[0.2, 0.8]]))
    assert answer.predictions(torch.tensor([[0.2, 0.8]]).log(), [])[0].prediction == pytest.approx(4)
    assert NumberInWords((0, 0.2, 0.4), rounded=True).gold([Example("0", {}, 0.25)]).tolist() == [[0, 1, 0]]


def test_text_cannot_spell_a_special_token_of_a_unigram_vocabulary():
    pieces = [(piece, -1.0) for piece in ("<unk>", "</s>", "<", "/", "s", ">", "a")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", eos_token="</s>"
    )
    assert SequenceBuilder(tokenizer, 16, None).tokenise(["a</s>"]) == [[6, 2, 3, 4, 5]]


def test_a_decoders_new_head_sees_where_a_pair_divides(tiny):
    model, _ = build(tiny("gpt2"), find("rte").task)
    ((line,),) = (
        row.source for row in model.readout.encode([Example("0", {"sentence1": "a", "sentence2": "b"})])
    )
    assert transformers.AutoTokenizer.from_pretrained(tiny("gpt2")).decode(line.ids) == "a\nb"
