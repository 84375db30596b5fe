"""The manual's figures and plots are those of docs/results.json."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("tqdm")
pytest.importorskip("matplotlib")

from benchmarks import __main__ as command
from benchmarks import models, plots, publish, results
from benchmarks.model import CASES
from benchmarks.peers import speed_up
from benchmarks.results import Table, rows_of, select

ROOT = Path(__file__).parents[1]
STORED = results.read(ROOT / "docs/results.json")
MACHINE = {"card": "Another card", "torch": "9.9"}


def run(module, *arguments):
    words = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True)


def text_of(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize("document", publish.DOCUMENTS)
def test_the_manual_has_the_stored_figures(document):
    text = text_of(ROOT / document)
    assert set(re.findall(r"<!-- generated: (.+) -->", text)) == set(publish.DOCUMENTS[document])
    assert text == publish.render(ROOT, document, STORED), "run python -m benchmarks.publish"


def test_the_manuals_plots_show_its_results(tmp_path):
    labels = re.compile(r">([^<>]+)</text>")
    for drawn in plots.draw(STORED, tmp_path):
        published = ROOT / "docs/images" / drawn.name
        assert set(labels.findall(text_of(drawn))) == set(labels.findall(text_of(published)))
    rows = rows_of(select(STORED, "models", case=("train", "infer"), batch=(256,)))
    times = {f"{row[form]:.1f}" for row in rows for form in ("ours", "eager")}
    assert times and times <= set(labels.findall(text_of(ROOT / "docs/images/models.svg")))
    assert "fuse(model)" in text_of(tmp_path / "batches.svg")
    ratios = {f"{row['speed-up']:.2f}" for row in rows_of(select(STORED, "everyday"))}
    assert ratios and ratios <= set(labels.findall(text_of(ROOT / "docs/images/overview.svg")))


@pytest.mark.parametrize("table", STORED, ids=lambda table: table.name)
def test_a_stored_table_says_how_it_was_measured(table):
    command.make_parser().parse_args(
        shlex.split(table.command.removeprefix("python -m benchmarks"))
    )
    assert {"card", "torch", "cuDNN", "fused_conv_bn"} <= table.machine.keys()
    for row in table.rows:
        assert row["spread"] >= 0
        if "over" in row:
            assert row["speed-up"] == pytest.approx(speed_up(row)["speed-up"], rel=2e-3)
        if row.get("reduce-overhead"):
            assert row["graph replays"] >= 1 + CASES[row["case"]].training


def test_a_new_row_replaces_only_the_one_that_measured_the_same():
    def table(name, label, *batches):
        return Table(name, label, MACHINE, rows=[{"model": "m", "batch": n} for n in batches])

    old = [table("a", "old", 1, 2), table("b", "old", 1), table("c", "old", 1)]
    merged = results.merge(old, [table("a", "new", 2, 3), table("b", "new"), table("c", "new", 1)])
    assert merged == [table("a", "old", 1), old[1], table("a", "new", 2, 3), table("c", "new", 1)]


def everyday_row(workload, ours):
    times = {"ours": ours, "eager": 40.0, "compile": 30.0, "reduce-overhead": 10.0}
    memory = {"our GiB": 1.0, "eager GiB": 2.0, "compile GiB": 2.0, "memory ratio": 0.5}
    others = {"our kernels": 4.25, "spread": 1.5, "graph replays": 2}
    return {**workload._asdict(), **times, **speed_up(times), **memory, **others}


def test_one_command_takes_a_run_into_the_page_and_the_readme(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    times = (20.0, 5.0, 5.0, 12.5, 5.0)
    rows = list(map(everyday_row, models.everyday(None, None, 224), times))
    results.write(tmp_path / "new.json", [Table("everyday", "the command", MACHINE, rows=rows)])
    result = run("benchmarks.publish", tmp_path / "new.json", "--root", tmp_path)
    assert result.returncode == 0, result.stderr

    page, readme = text_of(tmp_path / "docs/performance.md"), text_of(tmp_path / "README.md")
    assert "| resnet50 | sgd | 32 | 224 | 20.00 | 4.25 | 40.00 | 30.00 | 10.00 | 1.5 | 0.50" in page
    assert "`the command`: Another card, torch 9.9.\n" in page
    assert "| resnet50, sgd, batch 32 | 0.50 of the speed of reduce-overhead |" in page
    losses = re.findall(r"^\| (\w+) \| (\d+) \| .*, (\w+) \| .* \| ([\d.]+) \|$", readme, re.M)
    assert losses == [
        ("resnet50", "32", "channels_last", "0.50"),
        ("resnet50", "128", "NCHW", "0.80"),
    ]
    merged = results.read(tmp_path / "docs/results.json")
    assert rows_of(select(merged, "everyday"))[-5:] == rows
    assert select(merged, "routes") == select(STORED, "routes")


@pytest.mark.parametrize("name", ["zoo", "batches"])
def test_the_order_of_the_runs_is_not_that_of_a_table_of_models(name):
    passage = publish.DOCUMENTS["docs/performance.md"][name]
    rows = rows_of(select(STORED, name))
    forward, backward = ([Table(name, "", MACHINE, rows=each)] for each in (rows, rows[::-1]))
    assert len(rows) > 1 and passage(forward) == passage(backward)


def test_rows_from_two_cards_each_name_theirs():
    first, second, *_ = (everyday_row(each, 5.0) for each in models.everyday(None, None, 224))
    tables = [
        Table("everyday", "the command", {**MACHINE, "card": card}, rows=[row])
        for card, row in (("NVIDIA H100 80GB HBM3", first), ("NVIDIA H200", second))
    ]
    everyday = publish.DOCUMENTS["docs/performance.md"]["everyday"]
    cards = re.findall(r"^\| (\w+) \|.* 224 \| (H\w+) \|", everyday(tables), re.M)
    assert dict(cards) == {first["model"]: "H100", second["model"]: "H200"}
    assert "| card |" not in everyday(tables[:1])


@pytest.mark.parametrize("document", publish.DOCUMENTS)
def test_without_rows_no_figure_is_generated(document):
    passages = "".join(make([]) for make in publish.DOCUMENTS[document].values())
    assert not re.search(r"\d", passages)


@pytest.mark.parametrize("text", ["", "[]", '{"tables": [{"card": ""}]}', '{"tables": []}'])
def test_other_files_are_refused_in_a_sentence(text, tmp_path):
    (tmp_path / "other.json").write_text(text)
    result = run("benchmarks.plots", tmp_path / "other.json", tmp_path)
    assert result.returncode == 2 and "other.json" in result.stderr
