import peft
import pytest
import torch
import transformers

import gluetune
from gluetune.core.batch import TokenSequence
from gluetune.methods import compose, registry
from gluetune.methods.peft.prompt import SoftPrompt
from gluetune.tasks.task import Example
from tests.support.parts import moved_by_a_step, randomised, t5_scores
from tests.support.tiny import batch_of, build, scores_of, separable

TASK, EXAMPLES = separable()
LONG = Example("long", {"text": "the film was " * 20}, "great")
IDS = [40, 300, 77]


def tuned(folder, method="prompt-tuning", init="vocabulary", **request):
    return build(folder, TASK, method, options={"prompt-tuning": {"length": 3, "init": init}}, **request)


@pytest.mark.parametrize("family", ["bert", "roberta", "deberta-v2", "gpt2", "llama", "t5"])
def test_a_prompt_of_embeddings_is_those_tokens_in_front(tiny, family):
    model, _ = tuned(tiny(family), "prompt-tuning+prompted")
    model.parts["prompt-tuning"].prompt.data = model.backbone.embed(torch.tensor(IDS))
    plain, _ = build(tiny(family), TASK, "full+prompted")
    rows = [
        row._replace(
            source=[
                TokenSequence([*IDS, *text.ids], read=[at + 3 for at in text.read]) for text in row.source
            ]
        )
        for row in plain.readout.encode([*EXAMPLES, LONG])
    ]
    torch.testing.assert_close(scores_of(model, [*EXAMPLES, LONG]), plain(plain.batch(rows)).scores)


@pytest.mark.parametrize("family", ["bert", "mpnet", "bart", "qwen2", "t5"])
def test_a_row_scores_the_same_alone_and_in_a_batch(tiny, family):
    model = randomised(tuned(tiny(family))[0], "prompt-tuning")
    alone = torch.cat([scores_of(model, [example]) for example in [*EXAMPLES, LONG]])
    torch.testing.assert_close(scores_of(model, [*EXAMPLES, LONG]), alone, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_a_head_reads_the_texts_first_token_and_not_the_prompts(tiny, family):
    model, _ = tuned(tiny(family, labels=TASK.classes))
    hf_model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tiny(family, labels=TASK.classes)
    )
    ids = torch.tensor(model.readout.encode(EXAMPLES[:1])[0].source[0].ids)
    embedded = torch.cat([model.parts["prompt-tuning"].prompt, model.backbone.embed(ids)])
    states = hf_model.base_model(inputs_embeds=embedded[None]).last_hidden_state[:, 3:]
    expected = hf_model.classifier(hf_model.bert.pooler(states) if family == "bert" else states)
    torch.testing.assert_close(scores_of(model, EXAMPLES[:1]), expected)


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_only_the_prompt_trains(tiny, family):
    model, recipe = tuned(tiny(family), "prompt-tuning+prompted")
    assert model.trained_values() == 3 * 32
    assert moved_by_a_step(model, recipe, EXAMPLES) == {"prompt-tuning.prompt"}


def with_peft(hf_model, task_type, model):
    config = peft.PromptTuningConfig(task_type=task_type, num_virtual_tokens=3, num_transformer_submodules=1)
    theirs = peft.get_peft_model(hf_model, config).eval()
    theirs.prompt_encoder.default.embedding.weight = model.parts["prompt-tuning"].prompt
    return theirs


def test_agrees_with_peft_on_t5(tiny):
    ours = randomised(tuned(tiny("t5"))[0], "prompt-tuning")
    theirs = with_peft(transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny("t5")), "SEQ_2_SEQ_LM", ours)
    rows = [*EXAMPLES, LONG]
    torch.testing.assert_close(scores_of(ours, rows), t5_scores(theirs, ours, rows), atol=1e-4, rtol=1e-4)


def test_agrees_with_peft_on_a_decoder(tiny):
    ours = randomised(tuned(tiny("llama"), "prompt-tuning+prompted")[0], "prompt-tuning")
    theirs = with_peft(transformers.AutoModelForCausalLM.from_pretrained(tiny("llama")), "CAUSAL_LM", ours)
    for row, scores in zip(ours.readout.encode(EXAMPLES), scores_of(ours, EXAMPLES), strict=True):
        logits = theirs(input_ids=torch.tensor([row.source[0].ids])).logits[0, -1]
        torch.testing.assert_close(scores, logits.log_softmax(-1)[[pick.column for pick in row.picks]])


def test_where_a_prompt_starts(tiny):
    models = {init: tuned(tiny("t5"), init=init)[0] for init in ("vocabulary", "labels", "random")}
    prompts = {init: model.parts["prompt-tuning"].prompt for init, model in models.items()}
    backbone = models["labels"].backbone
    ordinary = backbone.embed(torch.arange(4, len(backbone.tokenizer)))
    assert all((ordinary == row).all(1).any() for row in [*prompts["vocabulary"], prompts["labels"][2]])
    for row, label in zip(prompts["labels"], TASK.classes, strict=False):
        torch.testing.assert_close(row, backbone.embed(torch.tensor(backbone.tokenise(label))).mean(0))
    assert 0.4 < prompts["random"].abs().max() <= 0.5


def test_a_new_head_learns_more_slowly_unless_another_part_sets_the_rate(tiny):
    model, _ = tuned(tiny("roberta"))
    part = model.parts["prompt-tuning"]
    shares = part.lr_multipliers(model)
    assert set(model.trained().values()) - shares.keys() == {part.prompt} and max(shares.values()) < 1
    model, _ = tuned(tiny("roberta"), "prompt-tuning+lora")
    assert not model.parts["prompt-tuning"].lr_multipliers(model)


def test_a_layer_on_a_pretrained_pooler_keeps_the_whole_rate(tiny):
    with_pooler, without = (tuned(tiny("bert", **config))[0] for config in ({"labels": TASK.classes}, {}))
    assert not with_pooler.parts["prompt-tuning"].lr_multipliers(with_pooler)
    assert without.parts["prompt-tuning"].lr_multipliers(without)


class MeanOfText(SoftPrompt):
    def attach(self, model):
        self.reserve(model, 2)
        self.seen = {}

    def rows(self, text, where):
        means = torch.stack(
            [text.embeddings[text.sequence_index == line].mean(0) for line in range(len(text.examples))]
        )
        for example, mean in zip(text.examples, means, strict=True):
            self.seen.setdefault(example, []).append(mean)
        return torch.stack([means, -means], 1)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_prompt_per_sequence_sees_its_own_text_and_no_candidate_answer(tiny, family):
    words = {"prompted": {"words": "very good,dull film"}}
    model, _ = build(tiny(family), TASK, "lora+prompted", options=words)
    model.attach("mean", MeanOfText(None))
    examples = [EXAMPLES[0], LONG, EXAMPLES[5]]
    together = model(batch_of(model, examples)).scores
    for example, row in enumerate(model.readout.encode(examples)):
        line = row.source[0]
        text = model.backbone.embed(torch.tensor(line.ids[: line.read[0] + 1] if line.read else line.ids))
        means = model.parts["mean"].seen[example]
        torch.testing.assert_close(means, [text.mean(0)] * (2 if family == "gpt2" else 1))
    torch.testing.assert_close(together, torch.cat([scores_of(model, [example]) for example in examples]))


def test_the_text_is_cut_to_leave_room(tiny):
    model, _ = tuned(tiny("bert"), max_length=16)
    assert batch_of(model, [LONG]).source.lengths.tolist() == [16]


@pytest.mark.parametrize(("family", "length"), [("bert", 14), ("t5", 16), ("gpt2", 10**12)])
def test_a_prompt_that_leaves_no_room_is_refused_by_name(train, tmp_path, family, length):
    with pytest.raises(gluetune.UsageError, match=r"no room.*--max-length 16.*prompt-tuning\.length"):
        train(family=family, method="prompt-tuning", max_length=16, options={"prompt-tuning.length": length})
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.parametrize("method", ["prompt-tuning", "spot", "attempt", "mpt", "mpt-source"])
def test_a_prompt_is_shorter_under_a_head_unless_its_length_is_given(method):
    def length(readout, **options):
        specs = compose.completed(registry.parse(f"{method}+{readout}"))
        return compose.configured(specs, {method: options})["part"][method]["length"]

    assert (length("prompted"), length("head"), length("head", length=100)) == (100, 20, 100)
