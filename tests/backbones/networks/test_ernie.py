"""ERNIE, and the user's table of entities."""

import json

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import gluetune
from gluetune.backbones.networks.entities import Linker, read_entities, word_continuations
from gluetune.backbones.pretrained import Pretrained
from tests.support.networks import language_model, logits_of, save_network
from tests.support.tiny import batch_of, build, separable

_PIECES = ["[UNK]", "new", "york", "times", "paris", "##ian", "in", "café", "2"]


@pytest.fixture(scope="module")
def word_pieces():
    tokenizer = Tokenizer(
        models.WordPiece({piece: at for at, piece in enumerate(_PIECES)}, unk_token="[UNK]")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="[UNK]")


def test_the_longest_whole_name_is_linked_at_its_first_token(word_pieces, tmp_path):
    (table := tmp_path / "e.csv").write_text("name,x\nnew york,1\nnew york times,2\nyork,3\nparis,4\n")
    names, _ = read_entities(str(table), word_pieces)
    linker = Linker(*names.shape, len(word_pieces))
    linker.names, linker.continues_word = names, word_continuations(word_pieces)
    ids = word_pieces("new york times in new york york parisian paris", return_tensors="pt")["input_ids"]
    assert linker(ids).tolist() == [[2, 0, 0, 0, 1, 0, 3, 0, 0, 4]]


def test_a_learned_vocabulary_links_no_name_inside_a_word(tiny):
    ids = Pretrained.find(tiny("entity-ernie")).tokenizer("goodly (Good", return_tensors="pt")["input_ids"]
    links = language_model(tiny("entity-ernie")).base_model.linker(ids)[0]
    assert links.nonzero().tolist() == [[len(links) - 2]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", "name,a,b\nnew york,0.5,-1\ncafé,2,0.25\n"),
        ("numbered.csv", "name,0,1\nnew york,0.5,-1\ncafé,2,0.25\n"),
        ("excel.csv", "\ufeffname;a;b\r\nnew york;0,5;-1\r\ncafé ;2;0,25\r\n"),
        ("margins.csv", ",name,a,b,\n,new york,0.5,-1,\n,café,2,0.25,\n"),
        ("bare.tsv", "new york\t0.5\t-1\ncafé\t2\t0.25\n"),
        ("lists.csv", 'name,vector\nnew york,"[0.5, -1]"\ncafé,2 0.25\n'),
        ("compact.csv", 'name,vector\nnew york,"[0.5,-1]"\ncafé,"2,0.25"\n'),
        (
            "rows.jsonl",
            "\n".join(
                json.dumps({"name": n, "vector": v})
                for n, v in [("new york", [0.5, -1]), ("café", [2, 0.25])]
            ),
        ),
        ("untidy.csv", "name,a,b\nnew york,0.5,-1\nnew  york,9,9\n,9,9\nrome,9,9\ncafé,2,0.25\n"),
    ],
)
def test_a_table_is_read_as_people_save_it(word_pieces, tmp_path, name, content):
    (table := tmp_path / name).write_bytes(content.encode())
    names, vectors = read_entities(str(table), word_pieces)
    assert (names.tolist(), vectors.tolist()) == ([[1, 2], [7, -1]], [[0.5, -1], [2, 0.25]])


@pytest.mark.parametrize("content", ['name,vector\nyork,"[1,2,3]"\n', "paris,0,1,2\nyork,1.0,2.0,3.0\n"])
def test_whole_numbers_in_a_list_or_a_header_are_not_misread(word_pieces, tmp_path, content):
    (table := tmp_path / "e.csv").write_text(content)
    assert read_entities(str(table), word_pieces).vectors.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name\nparis\nyork\n", "only one column"),
        ("name,a,b\nparis,1,2\nyork,1,nan\n", "row 3: 'nan' is not a finite number"),
        ("name,a,b\nparis,1,2\nyork,,2\n", "row 3: '' is not a finite number"),
        ("name,vector\nparis,1 2\nyork,1 2 3\n", "row 3: it has 3 numbers"),
        (",name,a\n0,paris,1\n1,york,2\n", "first column of .* has no names"),
        ("name,a\nrome,1\n", "no name that the vocabulary can spell"),
    ],
)
def test_a_bad_table_is_refused_with_its_row(word_pieces, tmp_path, content, message):
    (table := tmp_path / "e.csv").write_text(content)
    with pytest.raises(gluetune.UsageError, match=message):
        read_entities(str(table), word_pieces)


def test_it_starts_as_its_base_and_stays_so_where_nothing_is_linked(tiny, tmp_path):
    model, bert = language_model(tiny("entity-ernie", base=tiny("bert"))), language_model(tiny("bert"))
    tokenizer = Pretrained.find(tiny("bert")).tokenizer
    linked, unlinked = (tokenizer(text, return_tensors="pt")["input_ids"] for text in ("good film", "a film"))
    assert model.bert.linker(linked).tolist() == [[0, 1, 0, 0]]
    torch.testing.assert_close(logits_of(model, linked), logits_of(bert, linked))
    model.bert.encoder.layer[-1].entity_in.weight.data = torch.linspace(-1, 1, 256).view(64, 4)
    torch.testing.assert_close(logits_of(model, unlinked), logits_of(bert, unlinked))
    moved = ~torch.isclose(logits_of(model, linked), logits_of(bert, linked), atol=1e-5).all(-1)
    assert moved.tolist() == [[False, True, False, False]]
    with pytest.raises(gluetune.UsageError, match="ERNIE is built on BERT"):
        save_network(tmp_path, "entity-ernie", [], base=tiny("roberta"))


def test_training_makes_a_link_matter_and_never_moves_the_vectors(tiny):
    task, examples = separable()
    model, _ = build(tiny("entity-ernie", layers=4), task)
    encoder, optimiser = model.backbone.hf_model.bert, torch.optim.AdamW(model.trained().values(), 0.01)
    vectors, ids = encoder.entity_vectors.clone(), torch.from_numpy(batch_of(model, examples[:1]).source.ids)

    def link_matters():
        with encoder.linker.register_forward_hook(lambda _linker, _ids, links: 0 * links):
            without = encoder(ids[None]).last_hidden_state
        return not torch.allclose(encoder(ids[None]).last_hidden_state[0, 1], without[0, 1])

    assert not link_matters()
    model.loss(batch_of(model, examples), dropout=None).sum().backward()
    optimiser.step()
    assert link_matters() and torch.equal(encoder.entity_vectors, vectors)
