"""`compare --paper`: what the table says, and that LaTeX sets it."""

import csv
import re
import shutil
import subprocess
from statistics import fmean, stdev

import pytest
from markdown_it import MarkdownIt

import gluetune
from gluetune.analysis.comparison.paper import paper_table
from gluetune.data.tables.writing import unescape_cell
from gluetune.tasks.catalog import SUITES
from tests.analysis.comparison.made_up_arms import rewrite, write_arm
from tests.analysis.comparison.test_outputs import NAMES, Page
from tests.analysis.made_up import benchmark_split, table_task, task_named

RIGHT = {"weak": 0.2, "close": 0.8, "strong": 0.92}


def table_of(*places, **options):
    table = paper_table(gluetune.compare(*places, paper=True, **options))
    return table, {row[0].text: dict(zip(table.header, row, strict=True)) for row in table.rows}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    for method, right in RIGHT.items():
        for task in ("glue/rte", "glue/cola"):
            write_arm(folder / method, method, task=task, right=right)
    return [folder / method for method in RIGHT]


@pytest.mark.parametrize("baseline", [None, "weak"])
def test_only_the_best_is_bold_and_a_mark_shows_what_is_not_worse(runs, baseline):
    table, rows = table_of(runs, baseline=baseline)
    assert table.header == ["Method", "Trained parameters", "CoLA", "RTE", "Average"]
    assert list(rows) == list(RIGHT)
    for column in table.header[2:]:
        marks = [(row[column].bold, row[column].marks) for row in rows.values()]
        assert sorted(RIGHT, key=lambda name: float(rows[name][column].text)) == list(RIGHT)
        assert marks == [(False, ""), (False, "†"), (True, "")]
    assert [row["Trained parameters"].text for row in rows.values()] == ["10K", "100K", "1M"]
    assert "over 3 seeds" in table.title and "Matthews correlation for CoLA; accuracy for RTE" in table.title


def test_the_average_varies_by_seed_and_not_by_task(runs, cli, tmp_path):
    _, rows = table_of(runs)
    status, found = cli("compare", *runs, "--paper", "--out", tmp_path / "table.csv")
    by_task = [arm["scores"] for arm in found["arms"] if arm["name"] == "weak" and arm["task"] != "mean"]
    by_seed = list(map(fmean, zip(*by_task, strict=True)))
    assert (status, rows["weak"]["Average"].figure) == (0, f"{fmean(by_seed):.1f} ± {stdev(by_seed):.1f}")
    with (tmp_path / "table.csv").open(encoding="utf-8", newline="") as file:
        weak, *_ = csv.DictReader(file)
    assert float(weak["Average sd"]) == pytest.approx(stdev(by_seed))
    assert (weak["trained_parameters"], weak["RTE runs"], weak["RTE against best"]) == ("10000", "3", "worse")


def test_what_a_reader_must_know_is_footnoted_once(tmp_path):
    half = {"trained_rows": 500}
    for task in ("glue/rte", "glue/wnli"):
        write_arm(tmp_path, "full", task=task, protocol=half)
        failed, *_ = write_arm(tmp_path, "lora", task=task, protocol=half | {"warm_starts": ["full on mnli"]})
    rewrite(failed, status="failed", result=None)
    write_arm(tmp_path, "other", splits=[benchmark_split(task_named("glue/rte"), 90)], right=1, protocol=half)
    table, rows = table_of(tmp_path)
    notes = {mark: note for note, mark in table.notes.items()}

    def noted(cell):
        return {notes[mark] for mark in cell.marks.split(",") if mark in notes}

    assert table.remarks == ["Every method: trained on 500 of the 1,000 rows."]
    assert noted(rows["lora"]["Method"]) == {"warm start from full on mnli"}
    assert noted(rows["lora"]["WNLI"]) == {"2 runs", "1 more failed or did not finish"}
    assert "scored on other rows, so not compared" in noted(rows["other"]["Method"])
    assert (rows["other"]["RTE"].text, rows["other"]["RTE"].bold) == ("100.0", False)
    assert rows["lora"]["Average"].text == rows["other"]["WNLI"].text == "–"


def test_the_smallest_error_is_best_and_one_run_has_no_deviation(tmp_path):
    for rank, right in ((4, 0.1), (16, 0.9)):
        options = {"request": {"options": {"lora": {"rank": rank}}}, "task": table_task("number")}
        write_arm(tmp_path / str(rank), "lora", (1,), right=right, metric="mae", **options)
    table, rows = table_of(tmp_path)
    cells = {name: (row["own.csv"].bold, row["own.csv"].spread) for name, row in rows.items()}
    assert cells == {"lora (rank 16)": (True, ""), "lora (rank 4)": (False, "")}
    assert "one run each" in table.title and "lower is better" in table.title


@pytest.mark.parametrize("flags", [["--out", "table.html"], ["--on", "gold.csv"]])
def test_what_paper_cannot_do_is_refused(runs, cli, flags):
    status, found = cli("compare", *runs, "--paper", *flags)
    assert status == 2 and "--paper" in found["error"]["message"]


def test_awkward_names_stay_text(tmp_path):
    for at, name in enumerate(NAMES):
        write_arm(tmp_path / "runs", "m" * (at + 1), (1, 2), arm=name)
    files = [tmp_path / f"main results #1.{suffix}" for suffix in ("tex", "md", "csv")]
    comparison = gluetune.compare(tmp_path / "runs", paper=True, out=files)
    assert [warning.code for warning in comparison.warnings] == ["few_seeds"]
    latex = files[0].read_text("ascii")
    assert latex.count(r"\begin{tabular}") == latex.count(r"\label{tab:main-results-1}") == 1
    page = Page(MarkdownIt().enable("table").render(files[1].read_text("utf-8")))
    assert set(NAMES) <= set(page.texts) and len(page.all("table")) == len(page.all("strong")) == 1
    with files[2].open(encoding="utf-8", newline="") as file:
        names = [row["method"] for row in csv.DictReader(file)]
    assert set(map(unescape_cell, names)) == set(NAMES) and not any(name.startswith("=") for name in names)


@pytest.fixture(scope="module")
def wide_table(tmp_path_factory):
    """All of GLUE, for methods whose names LaTeX would trip over."""
    folder = tmp_path_factory.mktemp("wide")
    for at, name in enumerate(NAMES):
        for benchmark in SUITES["glue"].benchmarks:
            protocol = {"warm_starts": [name]} if at == 1 else None
            write_arm(
                folder,
                "m" * (at + 3),
                (1, 2),
                task=benchmark.name,
                arm=name,
                right=0.9 - at / 10,
                protocol=protocol,
            )
    gluetune.compare(folder, paper=True, out=folder / "results.tex")
    return folder / "results.tex"


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="pdflatex is not on PATH")
@pytest.mark.parametrize("packages", [None, "booktabs", "booktabs,graphicx"])
def test_latex_sets_the_table_alone_and_in_a_paper(wide_table, tmp_path, packages):
    shutil.copy(wide_table, tmp_path / "results.tex")
    body = r"\begin{document}Table~\ref{tab:results}.\input{results}\end{document}"
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass[twocolumn]{{article}}\usepackage{{{packages}}}{body}"
    )
    name = "paper" if packages else "results"
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout[-2000:]
    assert re.search(r"newlabel\{tab:results\}\{\{1\}", (tmp_path / f"{name}.aux").read_text())
    assert "Missing character" not in (tmp_path / f"{name}.log").read_text(errors="replace")
    assert ("Overfull" in done.stdout) == (packages == "booktabs")
