"""`check`: examine labelled rows before training on them."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from pydantic import Field

from gluetune.analysis.audit.classes import check_classes
from gluetune.analysis.audit.findings import PROBLEMS, review_sheet
from gluetune.analysis.audit.repeats import check_repeats, rows_by_text
from gluetune.analysis.audit.summary import Summary, summarise
from gluetune.analysis.audit.suspects import Search, find_suspects
from gluetune.api.outputs import Outcome, check_output
from gluetune.data.dataset import Dataset, Split
from gluetune.data.sources import open_dataset
from gluetune.data.tables.options import TableOptions
from gluetune.data.tables.writing import check_writable, write_table
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.recipes.arguments import Count, Keywords, PathLike, Seed, parse
from gluetune.tasks.task import Kind


class _Options(Keywords):
    limit: Count = 20_000
    data_seed: Seed = 0
    data_dir: Path | None = None
    out: Path | None = None


class Audit(Outcome):
    """What `check` found. The command's JSON leaves out `rows`."""

    task: str
    kind: Kind
    #: The columns read, as the options of these names take them: one name, or a list of several.
    text: str | list[str] | None
    text_pair: str | list[str] | None
    label: str | list[str] | None
    #: The metrics whose mean is each split's `majority`.
    metrics: tuple[str, ...]
    splits: dict[str, Summary]
    #: Equal for the same rows, whatever file format they came in.
    fingerprint: str
    #: How many rows have each problem.
    problems: dict[str, int]
    search: Search
    out: str | None
    warnings: list[Notice]
    #: The sheet for review.
    rows: list[dict[str, Any]] = Field(exclude=True, repr=False)


def check(
    task: Any,
    *,
    limit: int | None = None,
    data_seed: int | None = None,
    data_dir: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    **table: Unpack[TableOptions],
) -> Audit:
    """Describe every split of `task`, and list the rows that need review, likeliest wrong label first.

    The list is `rows` in the result, and is written to `out` in the format of its suffix. The search for
    wrong labels covers at most `limit` texts (20,000), drawn by `data_seed`; the rest covers every row.
    """
    given = {"limit": limit, "data_seed": data_seed, "data_dir": data_dir, "out": out}
    options, table = parse(_Options, given | dict(table))
    check_writable(options.out)
    check_output(options.out, [task, table.get("classes")], overwrite=overwrite, data_dir=options.data_dir)
    dataset = open_dataset(task, data_dir=options.data_dir, **table)
    declared, splits = dataset.task, _present_splits(dataset)

    summaries = {split.name: summarise(declared, split) for split in splits}
    by_text = rows_by_text(declared, splits)
    repeated, repeat_notices = check_repeats(declared, splits, by_text)
    misnamed, class_notices = check_classes(declared, splits, summaries)
    suspects = find_suspects(declared, by_text, limit=options.limit, seed=options.data_seed)
    findings = repeated + misnamed + suspects.findings
    rows = review_sheet(declared, findings)
    if options.out:
        write_table(options.out, rows)

    columns = declared.columns or {"text": declared.fields, "label": ("label",)}
    counts = Counter(finding.problem for finding in findings)
    return Audit(
        task=declared.name,
        kind=declared.kind,
        text=_as_option(columns.get("text", ())),
        text_pair=_as_option(columns.get("text_pair", ())),
        label=_as_option(columns.get("label", ())),
        metrics=declared.metrics,
        splits=summaries,
        fingerprint=_fingerprint(splits),
        problems={problem: counts[problem] for problem in PROBLEMS},
        search=suspects.search,
        out=str(options.out) if options.out else None,
        warnings=dataset.notices + repeat_notices + class_notices + suspects.notices,
        rows=rows,
    )


def _present_splits(dataset: Dataset) -> list[Split]:
    """Training rows first, so that leaks are counted in the scored splits. A benchmark may lack files."""
    splits, missing = [], []
    # The treebank's phrases are its training rows over again.
    names = [name for name in dataset.readers if name != "phrases" or dataset.task.columns]
    for name in sorted(names, key=lambda name: (name != "train", name.startswith("test"))):
        try:
            splits.append(dataset.split(name))
        except UsageError as error:
            if error.code != "missing_data":
                raise
            missing.append(error)
    if not splits:
        raise missing[0]
    dataset.notices += [Notice("missing_split", str(error)) for error in missing]
    return splits


def _as_option(columns: Sequence[str]) -> str | list[str] | None:
    return columns[0] if len(columns) == 1 else list(columns) or None


def _fingerprint(splits: Sequence[Split]) -> str:
    named = sorted(f"{split.name}={split.fingerprint}" for split in splits)
    return hashlib.sha256(" ".join(named).encode()).hexdigest()[:16]
