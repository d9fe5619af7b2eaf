"""Looking inside runs, and stopping them midway."""

import json
from contextlib import contextmanager
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from gluetune.training import strategies

# Some CUDA kernels add in whichever order their threads finish.
_TOLERANCE = 1e-4 if torch.cuda.is_available() else 0
# The loss is flat along these, so that rounding alone moves them.
_FLAT = ("key.bias", "answer.temperature") if torch.cuda.is_available() else ()


class Crash(BaseException):
    """Stands for a process that dies with no chance to tidy up."""


@contextmanager
def after_step(step, action):
    """Call `action` once `step` steps are done, before the trainer hears of the last."""
    fit = strategies.fit

    def watched(*arguments):
        for stepped in fit(*arguments):
            if stepped.clock.step + 1 == step:
                action(arguments[0])
            yield stepped

    with patch.object(strategies, "fit", watched):
        yield


def crash(_model):
    raise Crash


def weights(run):
    return load_file(run.path / "weights.safetensors")


def assert_same_weights(run, other):
    ours, theirs = (
        {name: value for name, value in weights(each).items() if not name.endswith(_FLAT)}
        for each in (run, other)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=_TOLERANCE)


def record(run):
    return json.loads((run.path / "run.json").read_text())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def saved_probabilities(run):
    rows = lines(run.path / "predictions" / "validation.jsonl")
    return torch.tensor([list(row["probabilities"].values()) for row in rows])


def probabilities(predictions):
    return torch.tensor([list(each.probabilities.values()) for each in predictions])
