import torch

from tests.support.tiny import batch_of, build_small, scores_of, separable


def test_predicting_word_by_word_gives_what_training_computes():
    task, examples = separable()
    model, _ = build_small("cnn", task, examples, cnn={"dropout": 0, "input_dropout": 0})
    torch.testing.assert_close(scores_of(model, examples), model(batch_of(model, examples), dropout=0).scores)
