"""Tables stored by column: Parquet files, DataFrames and the `datasets` library's sets."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gluetune.data.tables.table import PIECE_ROWS, Table, column_names, in_pieces
from gluetune.errors import UsageError

_Classes = dict[str, tuple[str, ...]]
#: A file's metadata does not say how long its rows are once decoded, so only this many are decoded at a time.
_DECODED_ROWS = 32


def read_parquet(path: Path) -> Iterator[Table]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Without these two settings, a whole row group is held in memory.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            classes = _declared_classes(described.get("info", {}).get("features") or {})
            batches = file.iter_batches(_DECODED_ROWS, use_threads=False)
            blocks = ([column.to_pylist() for column in batch.columns] for batch in batches)
            yield from _pieces(str(path), file.schema_arrow.names, blocks, classes)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UsageError(
            "bad_parquet", f"{path} cannot be read as Parquet ({error}). Write or download it again."
        ) from error


def read_hugging_face(name: str, dataset: Any) -> Iterator[Table]:
    batches = (dataset[start : start + _DECODED_ROWS] for start in range(0, len(dataset), _DECODED_ROWS))
    blocks = ([list(map(_plain, cells)) for cells in batch.values()] for batch in batches)
    return _pieces(name, list(dataset[0:1]), blocks, _declared_classes(dataset.features))


def read_data_frame(name: str, frame: Any) -> Iterator[Table]:
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    parts = (
        frame.iloc[start : start + PIECE_ROWS].astype(object) for start in range(0, len(frame), PIECE_ROWS)
    )
    blocks = (
        [list(map(_plain, column)) for _, column in part.where(part.notna(), None).items()] for part in parts
    )
    return _pieces(name, list(map(str, frame.columns)), blocks, {})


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


def _pieces(
    name: str, titles: Sequence[str], blocks: Iterable[list[list[Any]]], classes: _Classes
) -> Iterator[Table]:
    """Regroup blocks, which hold the cells of some rows column by column, into pieces of a table."""

    def rows() -> Iterator[tuple[Any, ...]]:
        for block in blocks:
            named = [
                [_class_name(cell, classes[title]) for cell in column] if title in classes else column
                for title, column in zip(titles, block, strict=True)
            ]
            yield from zip(*named, strict=True)

    for piece in in_pieces(enumerate(rows(), 1)):
        numbers = [number for number, _ in piece]
        yield Table(name, column_names(titles), [row for _, row in piece], numbers, declared_classes=classes)


def _class_name(cell: Any, names: tuple[str, ...]) -> Any:
    if isinstance(cell, list):
        return [_class_name(item, names) for item in cell]
    if isinstance(cell, int) and cell < len(names):
        return names[cell] if cell >= 0 else None  # The hub hides a test set's labels as -1.
    return cell
