from gluetune.data.sources import open_dataset
from gluetune.data.tables.reading import read_table


def test_a_quoted_empty_cell_in_a_lone_column_is_empty(tmp_path):
    (tmp_path / "one.csv").write_text('text\ngreat\n""\nawful\n')
    assert '""' not in read_table(tmp_path / "one.csv").cells("text")


def test_the_commoner_mark_joins_labels():
    labels = ["a|b", "b|c", "a", "b", "c", "a|c", "a;b"]
    rows = [{"text": f"row {index}", "label": label} for index, label in enumerate(labels)]
    assert open_dataset(rows, kind="multilabel").split("all").examples[0].label == ("a", "b")
