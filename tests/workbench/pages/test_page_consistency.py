"""Pages agree with each other and with the recorded run."""

import re

import pytest
from streamlit.testing.v1 import AppTest

from diagnosis import Diagnosis, Finding
from store import Run
from store.sql import console
from tests.records import start_run
from tests.workbench import stores
from tests.workbench.page_driver import get_figures, get_markup, get_text
from workbench.analysis import comparison, run_groups
from workbench.cli.import_command import build_import_options
from workbench.importers.pipeline import import_run
from workbench.render.formats import get_rule_title
from workbench.reports import html_report as report
from workbench.server.launcher import APP
from workbench.server.workspace import SAMPLES


def open_compare_page(*runs, signals="reward"):
    page = AppTest.from_file(APP, default_timeout=120).switch_page("../pages/compare.py")
    page.query_params.update({"runs": list(runs), "signals": signals})
    assert not page.run().exception
    return page


def test_each_run_is_judged_by_its_own_findings(monkeypatch):
    monkeypatch.setattr("sys.argv", ["app.py", str(SAMPLES)])
    page_text = get_text(
        open_compare_page("negative-kl", "gradient-blowup", "sentiment-a2c", "sentiment-ppo")
    )

    assert re.findall(r"\d of 1 failed(?:, \d recovered)?", page_text) == [
        *["1 of 1 failed, 0 recovered"] * 3,
        "0 of 1 failed",
    ]


@pytest.mark.parametrize(
    ("ending", "reason"),
    [({"ending": None}, "killed"), ({"ending": "stop", "stop_reason": "reward"}, "failing reward")],
)
def test_crashed_run_counts_as_failed(app, tmp_path, ending, reason):
    stores.write_scripted_run(tmp_path / "dead", (1, 2), **ending)

    assert (
        "1 of 1 failed" in (page_text := get_text(open_compare_page("dead")))
        and reason in page_text
    )


@pytest.mark.parametrize("setting", ["guards.skip_spikes=true", "steps=31"])
def test_runs_that_train_differently_are_not_seeds(tmp_path, setting):
    stores.write_scripted_run(tmp_path / "a", ())
    stores.write_scripted_run(tmp_path / "b", (), config=stores.make_config(setting, "seed=1"))

    groups = run_groups.group_runs(
        {name: comparison.read_properties(Run(tmp_path / name)) for name in "ab"}, None
    )

    assert [list(group.differences) for group in groups] == [[], [setting.partition("=")[0]]]


@pytest.fixture
def trl_run(tmp_path):
    record = (
        "{{'loss': 0.1, 'reward': 0.5, 'kl': 0.0{0}, 'completions/mean_length': 9, 'epoch': 0.{0}}}"
    )
    (log := tmp_path / "trl.log").write_text("\n".join(map(record.format, range(1, 6))) + "\n")
    import_run([log], tmp_path / "trl", build_import_options(framework="trl"))
    return Run(tmp_path / "trl")


def test_trl_kl_is_not_plotted_as_k1_per_response(app, trl_run):
    (chart,) = get_figures(open_compare_page("failing", "trl", signals="kl"))

    assert [trace["name"] for trace in chart["data"]] == ["failing"]
    assert "KL per token" in (page_text := get_text(app("overview", run="trl", metrics="kl")))
    assert "(k1)" not in page_text


def test_import_shows_kl_and_hides_importer_keys(app, trl_run):
    page = report.render_html(trl_run, [])

    assert "<b>KL per token</b>" in page and "imported." not in page
    assert "settings.kl.coef" not in get_text(app("overview", run="trl"))


def test_changed_thresholds_reach_every_part_of_the_diagnosis(app, root):
    threshold_override = "negative_kl.depth=1000"
    page = app("diagnosis", run="failing", look="order", thresholds=threshold_override)
    assert "Negative KL" in get_text(app("diagnosis", run="failing", look="order"))

    assert "<b>Negative KL</b>" not in get_markup(page)
    assert threshold_override in page.code[0].value
    assert "<h2>Negative KL" not in report.render_html(
        Run(root / "failing"), [], thresholds=[threshold_override]
    )


def test_finding_has_one_severity_on_every_page(app, monkeypatch, tmp_path):
    stores.write_scripted_run(tmp_path / "chain", (1,))
    root = Finding("starvation", "warning", 1, 1, "Starved.")
    stall = Finding("stall", "critical", 1, 1, "Stalled.", follows="starvation")
    monkeypatch.setattr(
        "workbench.ui.data.diagnose_with_fault_fixes", lambda *_: Diagnosis([root, stall], [], [])
    )

    for page in ("runs", "overview", "diagnosis"):
        assert f"warning {get_rule_title('starvation')}" in get_text(
            app(page, run="chain", search="chain")
        )


def test_diagnosis_and_timing_give_the_same_seconds(app, monkeypatch):
    monkeypatch.setattr("sys.argv", ["app.py", str(SAMPLES / "starvation")])
    diagnosis = get_text(app("diagnosis", run="starvation", look="order"))
    first, last = map(int, re.search(r"starvation steps (\d+) to (\d+)", diagnosis).groups())

    seconds = {
        bar["name"]: sum(y for x, y in zip(bar["x"], bar["y"], strict=True) if first <= x <= last)
        for bar in get_figures(app("timing", run="starvation"))[0]["data"]
        if bar["name"] not in ("evaluation", "checkpoint")
    }

    assert (
        f"took {seconds['discarded']:.3g} of the {sum(seconds.values()):.3g} seconds" in diagnosis
    )


@pytest.mark.slow
def test_live_diagnosis_refreshes_only_on_request(app, tmp_path):
    with start_run(tmp_path / "live") as writer:
        page = app("diagnosis", run="live")
        for step in range(1, stores.ONSET + 6):
            writer.commit_steps(stores.make_step_record(writer.path, step, True))

        assert "went negative" not in get_text(page.run()) and "step 21" in get_text(page)
        assert "went negative" in get_text(page.button(key="show-latest").click().run())


def test_browser_that_is_one_refresh_behind_does_not_move_step(app, tmp_path):
    with start_run(tmp_path / "live") as writer:
        for step in (1, 2):
            writer.commit_steps(stores.make_step_record(writer.path, step, False))
        page = app("timing", run="live")
        behind = page._tree.get_widget_states()
        writer.commit_steps(stores.make_step_record(writer.path, 3, False))

        page.run()._run(behind)

        assert "step" not in page.query_params and "Step 3:" in get_text(page)


def test_sql_examples_separate_multiple_runs(app, root):
    page = app("sql", run="failing")
    page.multiselect(key="sql-runs").select("crashed").run()
    counts = page.dataframe[0].value["run_name"].value_counts().to_dict()
    assert counts == {"failing": 30, "crashed": 12}

    for sql in console.get_examples(several_runs=True).values():
        assert console.run_query([root / "failing", root / "crashed"], sql).columns[0] == "run_name"
