"""Run a model over many examples, in micro-batches of similar length."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from gluetune.core import time_limit
from gluetune.core.batch import chunks
from gluetune.core.devices import tokens_per_pass
from gluetune.core.estimator import Inferred
from gluetune.core.interfaces import ABSENT
from gluetune.core.memory import keep_freed_memory
from gluetune.core.model import Model
from gluetune.data.windows import windows
from gluetune.errors import RunError
from gluetune.progress import progress
from gluetune.tasks.task import Example

# A pass that has run for this long gives a fair estimate of how long the rest will take.
_SECONDS_TO_ESTIMATE = 2.0


@torch.no_grad()
def score_table(
    model: Model, examples: Sequence[Example], batch_size: int | None = None
) -> tuple[Tensor, int]:
    """Return the model's logits for `examples`, `[E, answers]` on the CPU, and how many were truncated."""
    blocks: list[Tensor] = []
    indices: list[int] = []
    cut = done = tokens_encoded = tokens_done = 0
    began = time.monotonic()
    keep_freed_memory()
    max_tokens = tokens_per_pass(model.device, training=False) * model.backbone.inference_token_factor
    with progress("Predicting", len(examples)) as show_progress, ExitStack() as context:
        for part in model.parts.values():
            context.enter_context(part.predicting())
        for window in windows(examples):
            rows = model.readout.encode(window)
            cut += sum(row.cut for row in rows)
            order = sorted(range(len(rows)), key=lambda index: -rows[index].tokens)
            indices += [done + index for index in order]
            tokens_encoded += sum(row.tokens for row in rows)
            longest_first = [rows[index] for index in order]
            for chunk in chunks(longest_first, batch_size, max_tokens, model.num_virtual_tokens):
                blocks.append(model(model.batch(chunk)).scores)
                done += len(chunk)
                show_progress(done, "")
                if limit := time_limit.enforced():
                    tokens_done += sum(row.tokens for row in chunk)
                    fraction = tokens_done / max(1, tokens_encoded) * len(indices) / len(examples)
                    _check_pace(limit, time.monotonic() - began, fraction, len(examples))
    widest = max(block.shape[1] for block in blocks)
    padded = [nn.functional.pad(block, (0, widest - block.shape[1]), value=ABSENT) for block in blocks]
    table = torch.cat(padded).cpu()[torch.tensor(indices).argsort()]
    if not table.isfinite().all():
        raise RunError("non_finite", "The model's scores are not finite. Train it again with a lower --lr.")
    return table, cut


def _check_pace(limit: time_limit.TimeLimit, seconds: float, fraction: float, rows: int) -> None:
    """Refuse the run if, at the speed so far, the remaining rows would overrun `--time-limit`."""
    if seconds > _SECONDS_TO_ESTIMATE and fraction:
        rest = seconds / fraction - seconds
        # Training on rows costs several times as much as this pass over them.
        enough = rest + 2 * seconds / fraction
        limit.require(rest, f"Reading {rows:,} rows before the first step", enough=enough)


def count_cut(model: Model, examples: Sequence[Example]) -> int:
    """Return how many of `examples` are truncated to the length limit, without running the model."""
    return sum(row.cut for window in windows(examples) for row in model.readout.encode(window))


def infer(model: Model, examples: Sequence[Example], batch_size: int | None = None) -> Inferred:
    """Return the model's prediction for each of `examples`, and how many were truncated."""
    if not examples:
        return Inferred([], 0)
    scores, cut = score_table(model, examples, batch_size)
    return Inferred(model.readout.answer.predictions(scores, examples), cut)
