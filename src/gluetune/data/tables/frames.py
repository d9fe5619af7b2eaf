"""Reading columnar tables: Parquet files, pandas DataFrames and Hugging Face `datasets.Dataset`s."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gluetune.data.tables.table import CHUNK_ROWS, Table, column_names
from gluetune.errors import UsageError

_Classes = dict[str, tuple[str, ...]]
#: A file's metadata does not say how long its rows are once decoded, so only this many are decoded at a time.
_DECODED_ROWS = 32


def read_parquet(path: Path) -> Iterator[Table]:
    """Yield a Parquet file in chunks, with names in place of the numbers of any `ClassLabel` column."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Without these two settings, a whole row group is held in memory.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            classes = _declared_classes(described.get("info", {}).get("features") or {})
            batches = file.iter_batches(_DECODED_ROWS, use_threads=False)
            blocks = ([column.to_pylist() for column in batch.columns] for batch in batches)
            yield from _as_chunks(str(path), file.schema_arrow.names, blocks, classes)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UsageError(
            "bad_parquet", f"{path} cannot be read as Parquet ({error}). Write or download it again."
        ) from error


def read_hugging_face(name: str, dataset: Any) -> Iterator[Table]:
    """Yield a `datasets.Dataset` in chunks, with names in place of `ClassLabel` numbers."""
    batches = (dataset[start : start + _DECODED_ROWS] for start in range(0, len(dataset), _DECODED_ROWS))
    blocks = ([list(map(_plain, cells)) for cells in batch.values()] for batch in batches)
    return _as_chunks(name, list(dataset[0:1]), blocks, _declared_classes(dataset.features))


def read_data_frame(name: str, frame: Any) -> Iterator[Table]:
    """Yield a DataFrame in chunks. A named index becomes a column, and missing values become None."""
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)

    def block(start: int) -> list[list[Any]]:
        part = frame.iloc[start : start + CHUNK_ROWS].astype(object)
        return [list(map(_plain, column)) for _, column in part.where(part.notna(), None).items()]

    return _as_chunks(name, list(map(str, frame.columns)), map(block, range(0, len(frame), CHUNK_ROWS)), {})


def _plain(cell: Any) -> Any:
    """Convert a NumPy array or scalar into a Python list or number."""
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _declared_classes(features: Mapping[str, Any]) -> _Classes:
    """Return the class names of each `ClassLabel` column, from `datasets` features or their JSON form."""

    def part(feature: Any, key: str) -> Any:
        return feature.get(key) if isinstance(feature, dict) else getattr(feature, key, None)

    found = {}
    for column, feature in features.items():
        inner = feature[0] if isinstance(feature, list) and feature else part(feature, "feature") or feature
        if isinstance(names := part(inner, "names"), list):
            found[column] = tuple(str(name).strip() for name in names)
    return found


def _as_chunks(
    name: str, titles: Sequence[str], blocks: Iterable[list[list[Any]]], classes: _Classes
) -> Iterator[Table]:
    """Regroup blocks, which hold the cells of some rows column by column, into chunks of a table."""

    def rows() -> Iterator[tuple[Any, ...]]:
        for block in blocks:
            named = [
                [_class_name(cell, classes[title]) for cell in column] if title in classes else column
                for title, column in zip(titles, block, strict=True)
            ]
            yield from zip(*named, strict=True)

    return Table(name, column_names(titles), declared_classes=classes).with_rows(enumerate(rows(), 1))


def _class_name(cell: Any, names: tuple[str, ...]) -> Any:
    """Replace a `ClassLabel` number, or each of a list of them, with its name."""
    if isinstance(cell, list):
        return [_class_name(item, names) for item in cell]
    if isinstance(cell, int) and cell < len(names):
        return names[cell] if cell >= 0 else None  # The hub hides a test set's labels as -1.
    return cell
