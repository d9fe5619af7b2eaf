import transformers

from gluetune.exporting.tokenizing import standalone_tokenizer


def test_a_saved_decoder_tokenizer_separates_pairs_as_the_run_did(tiny, tmp_path):
    standalone_tokenizer(transformers.AutoTokenizer.from_pretrained(tiny("gpt2")), 64, "\n").save_pretrained(
        tmp_path
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [tokenizer.decode(tokenizer(*texts).input_ids) for texts in (["a"], ["a", "b"])] == ["a", "a\nb"]
