"""Tables stored by column: Parquet files, DataFrames and the `datasets` library's sets."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gluetune.data.tables.table import PIECE_ROWS, Table, column_names
from gluetune.errors import UsageError

_Classes = dict[str, tuple[str, ...]]


def read_parquet(path: Path) -> Iterator[Table]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Without these two settings, a whole row group is held in memory.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            classes = _declared_classes(described.get("info", {}).get("features") or {})
            start = 0
            for batch in file.iter_batches(PIECE_ROWS):
                cells = [column.to_pylist() for column in batch.columns]
                yield _piece(str(path), batch.schema.names, cells, start, classes)
                start += len(batch)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UsageError(
            "bad_parquet", f"{path} cannot be read as Parquet ({error}). Write or download it again."
        ) from error


def read_hugging_face(name: str, dataset: Any) -> Iterator[Table]:
    classes = _declared_classes(dataset.features)
    for start in range(0, len(dataset), PIECE_ROWS):
        batch = dataset[start : start + PIECE_ROWS]
        yield _piece(
            name, list(batch), [list(map(_plain, cells)) for cells in batch.values()], start, classes
        )


def read_data_frame(name: str, frame: Any) -> Iterator[Table]:
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    for start in range(0, len(frame), PIECE_ROWS):
        part = frame.iloc[start : start + PIECE_ROWS].astype(object)
        cells = [list(map(_plain, column)) for _, column in part.where(part.notna(), None).items()]
        yield _piece(name, list(map(str, frame.columns)), cells, start, {})


def _plain(cell: Any) -> Any:
    """NumPy's arrays and scalars as Python's."""
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _declared_classes(features: Mapping[str, Any]) -> _Classes:
    """The names of each `ClassLabel`, or list of them, whether given as objects or in their JSON form."""

    def part(feature: Any, key: str) -> Any:
        return feature.get(key) if isinstance(feature, dict) else getattr(feature, key, None)

    found = {}
    for column, feature in features.items():
        inner = feature[0] if isinstance(feature, list) and feature else part(feature, "feature") or feature
        if isinstance(names := part(inner, "names"), list):
            found[column] = tuple(str(name).strip() for name in names)
    return found


def _piece(name: str, titles: Sequence[str], cells: list[list[Any]], start: int, classes: _Classes) -> Table:
    named = [
        [_class_name(cell, classes[title]) for cell in column] if title in classes else column
        for title, column in zip(titles, cells, strict=True)
    ]
    rows = list(zip(*named, strict=True))
    numbers = list(range(start + 1, start + len(rows) + 1))
    return Table(name, column_names(titles), rows, numbers, declared_classes=classes)


def _class_name(cell: Any, names: tuple[str, ...]) -> Any:
    if isinstance(cell, list):
        return [_class_name(item, names) for item in cell]
    if isinstance(cell, int) and cell < len(names):
        return names[cell] if cell >= 0 else None  # The hub hides a test set's labels as -1.
    return cell
