"""The Slices and Prompts pages, and the slice filter of the other pages, on a sample run."""

import pytest

from rollscope_core.command_line import invoke_command
from store import Run
from tests.workbench.page_driver import get_figures, get_link_targets, get_text
from workbench.cli import report_command
from workbench.server.workspace import SAMPLES

RUN, SLICE = "task-regression", "negative-review"


@pytest.fixture
def visit(app, monkeypatch):
    monkeypatch.setattr("sys.argv", ["app.py", str(SAMPLES)])
    return lambda page, **params: app(page, **{"run": RUN} | params)


def read_slice_rewards():
    query = "SELECT avg(reward) AS reward FROM rollouts WHERE slice = ? GROUP BY step ORDER BY step"
    return Run(SAMPLES / RUN).query(query, [SLICE])["reward"].tolist()


def test_slices_page_lists_the_regressing_task_first(visit):
    page = visit("slices")
    assert f"{SLICE} regresses" in get_text(page)
    assert get_link_targets(page, "trajectories")[0]["slice"] == SLICE


def test_slices_page_regroups_and_rejects_an_unknown_column(visit):
    assert {t["slice"] for t in get_link_targets(visit("slices", by="answer"), "prompts")} >= {"9"}
    assert "no column 'level'" in get_text(visit("slices", by="level"))


def test_list_of_runs_flags_the_regressing_task(app, monkeypatch):
    monkeypatch.setattr("sys.argv", ["app.py", str(SAMPLES / RUN)])
    assert f"regressing {SLICE}" in get_text(app("runs"))


def test_overview_plots_each_validation_set(visit):
    names = [{trace.get("name") for trace in f["data"]} for f in get_figures(visit("overview"))]
    assert {SLICE, "positive-review", "max-digit"} in names


def test_run_without_slices_says_how_to_get_them(visit):
    assert "--slice-by" in get_text(visit("slices", run="negative-kl"))


def test_overview_plots_the_selected_slice(visit):
    reward = get_figures(visit("overview", slice=SLICE))[0]["data"][0]["y"]
    assert reward == pytest.approx(read_slice_rewards())


def test_compare_plots_the_selected_slice(visit):
    reward = get_figures(visit("compare", runs=RUN, slice=SLICE))[0]["data"][0]["y"]
    assert reward == pytest.approx(read_slice_rewards())


def test_trajectories_and_behavior_read_only_the_selected_slice(visit):
    assert "4 rollouts in 1 group" in get_text(visit("trajectories", slice=SLICE))
    assert "sample of 160 responses" in get_text(visit("behaviour", slice=SLICE))


def test_unknown_slice_is_reported(visit):
    text = get_text(visit("trajectories", slice="absent"))
    assert "There is no slice 'absent'" in text and "64 rollouts" in text


def test_prompts_page_filters_and_exports(visit):
    page = visit("prompts", slice="max-digit", max=0)
    (row,) = Run(SAMPLES / RUN).rows(
        "SELECT count(*) AS n FROM (SELECT prompt_id FROM rollouts WHERE slice = 'max-digit' "
        "GROUP BY prompt_id HAVING max(reward) = 0)"
    )
    assert len(get_link_targets(page, "trajectories")) == row["n"] > 0
    page.button("export-prompts").click().run()
    assert page.get("download_button")[0].label == f"Download {row['n']} rows as JSONL"


@pytest.mark.parametrize("suffix", [".html", ".md"])
def test_report_has_only_the_selected_slice(tmp_path, suffix):
    out = tmp_path / f"report{suffix}"
    arguments = [str(SAMPLES / RUN), "--slice", SLICE, "--out", str(out)]
    assert invoke_command(report_command.main, "report", arguments) == 0
    results = out.read_text().partition("<h2>Config")[0]
    assert f"{SLICE} regresses" in results and "max-digit" not in results
