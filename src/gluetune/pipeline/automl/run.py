"""`train` with no model and no method: try what fits in the time, and keep the best on held-out rows."""

from typing import Literal

import torch

from gluetune.api.results import describe_rows
from gluetune.core.time_limit import TimeLimit
from gluetune.data.dataset import Split
from gluetune.messages import Notice
from gluetune.pipeline.run import Fitted, Job
from gluetune.runs.record import Record

_DEFAULT_SECONDS = 600.0


class Automatic(Job):
    def fit(self, record: Record, device: torch.device) -> Fitted:
        (rows,) = self.tasks
        limit = self.time_limit or TimeLimit(self.started, _DEFAULT_SECONDS)
        # Its scikit-learn would cost every other run 90 MB.
        from gluetune.pipeline.automl.search import AutomaticChoice

        choice = AutomaticChoice(
            self.args, rows.task, rows.training, sum(map(len, rows.scored)), device, limit
        )
        winner = choice.run()
        record.candidates = [candidate for _, candidate in choice.entries]
        record.warnings += choice.notices
        record.protocol.trained_rows = winner.rows_solved
        recipe = winner.recipe.model_copy(update={"select_on": "holdout"})
        self.begin(record, recipe, winner.pretrained, winner.model.device)
        self.folder.log.write_bytes(winner.log)
        fitted = Fitted(winner.model, recipe, winner.position)
        if not winner.held:
            return fitted
        how: Literal["holdout", "cross-validation"] = (
            "cross-validation" if winner.cross_validated else "holdout"
        )
        record.protocol.calibrated_on = how
        if not rows.scored:
            # No fold can hold out a class's only row, and leaving such rows out makes the score partial.
            held = Split(
                "validation", winner.held, len(rows.training if winner.cross_validated else winner.held)
            )
            fitted.estimated = [(held, winner.predictions)]
            record.data |= describe_rows([held])
            record.protocol.estimate = how
            message = (
                f"The score is estimated by {how}, and the saved model has since learned those rows. "
                "They also chose among the candidates, so it may be slightly optimistic."
            )
            record.warnings.append(Notice("estimated", message))
        return fitted
