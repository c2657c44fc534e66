import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.workbench.page_driver import PAGES, get_figures, get_link_targets, get_markup, get_text
from tests.workbench.stores import ONSET

EXPECTED = {
    "failing": {
        "overview": "KL to the reference",
        "trajectories": "Rollout 3000",
        "timing": "Step 30: 300 ms",
        "diagnosis": "padding-after-eos",
        "replay": "has not been replayed",
        "launch": "Changed setting",
        "sql": "30 rows",
    },
    "empty": {
        "overview": "No steps",
        "trajectories": "No rollouts yet",
        "timing": "No step has been timed",
        "diagnosis": "skipped",
        "replay": "Nothing to replay",
        "launch": "No overrides",
        "sql": "0 rows",
    },
    "damaged": dict.fromkeys(PAGES[1:], "Restore it from a copy"),
    "absent": dict.fromkeys(PAGES[1:], "Run 'absent' was not found"),
}


@pytest.mark.parametrize("page", PAGES[1:])
@pytest.mark.parametrize("run", EXPECTED)
def test_every_page_renders_every_run_kind_with_escaped_text(app, run, page):
    opened_page = app(page, run=run, mode="fork")

    assert EXPECTED[run][page] in get_text(opened_page)
    assert "<img" not in get_markup(opened_page)
    assert "<img" not in str(get_figures(opened_page))
    assert not any("onerror" in element.value for element in opened_page.markdown)


@pytest.mark.parametrize("page", PAGES)
def test_every_page_shows_instructions_without_runs(app, page, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["app.py", str(tmp_path)])

    assert "No runs yet" in get_text(app(page, mode="fork"))


@pytest.mark.slow
def test_no_page_imports_torch(root):
    script = (
        "import sys, streamlit; from tests.workbench.page_driver import *\n"
        f"sys.argv = ['app.py', {str(root)!r}]\n"
        "streamlit.config.set_option('server.address', '127.0.0.1')\n"
        "pages = PAGES + OTHER_PAGES\n"
        "assert all(get_text(visit_page(page, run='failing', mode='fork')) for page in pages)\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_runs_shows_status_lineage_and_the_worst_finding(app):
    opened_page = app("runs")
    listed_runs = [target["run"] for target in get_link_targets(opened_page, "overview")]

    assert listed_runs.index("fixed") == listed_runs.index("failing") + 1
    for expected_text in ("critical", "killed", "failed", "unreadable", "kl.coef=0.05"):
        assert expected_text in get_text(opened_page)
    assert get_link_targets(app("runs", search="KILLED"), "overview") == [{"run": "empty"}]


def test_overview_shades_the_finding_and_marks_checkpoints_and_nan(app):
    entropy = get_figures(app("overview", run="failing", signals="entropy"))[0]
    steps_by_symbol = {trace["marker"].get("symbol"): trace["x"] for trace in entropy["data"]}

    assert (steps_by_symbol["x"], steps_by_symbol["triangle-up"]) == ([3], [10, 20, 30])
    assert entropy["layout"]["shapes"][0]["x0"] == pytest.approx(ONSET, abs=1)


def test_fork_overview_marks_the_fork_step(app):
    reward = get_figures(app("overview", run="fixed", signals="reward"))[0]
    spans = [(trace["x"][0], trace["x"][-1]) for trace in reward["data"][:3]]

    assert spans == [(10, 30), (1, 10), (10, 30)]
    assert reward["layout"]["shapes"][-1]["x0"] == 10


def test_overview_leads_with_the_exception(app):
    assert "Failed in update, on rank 0 Ended. <img" in get_text(app("overview", run="crashed"))


def get_listed_rollouts(opened_page):
    return list(
        dict.fromkeys(t["rollout"] for t in get_link_targets(opened_page, None) if "rollout" in t)
    )


@pytest.mark.parametrize(
    ("view", "rollouts"),
    [
        ({"order": "kl-low"}, [505, 504, 503, 502, 501, 500]),
        ({"order": "reward-high", "show": "kept"}, [503, 502, 501, 500]),
        ({"show": "dropped"}, [504, 505]),
        ({"find": "NEEDLE"}, [502]),
        ({"split": "eval", "prompt": "held"}, [1009, 2009, 3009]),
        ({"step": "x", "order": "x", "rollout": "-1", "show": "dropped"}, [3004, 3005]),
    ],
)
def test_link_restores_list_of_rollouts(app, view, rollouts):
    assert get_listed_rollouts(app("trajectories", run="failing", **{"step": 5} | view)) == rollouts


def test_link_restores_token_with_its_numbers(app):
    page_text = get_text(app("trajectories", run="failing", step=ONSET, rollout=1604, position=4))

    assert "Rollout 1604 dropped: surplus" in page_text
    assert (
        "Token 4 <|endoftext|> padding not trained SQL kl -3 logp_sampler 0 logp_old -6"
        in page_text
    )


def test_stepping_moves_the_link(app):
    opened_page = app("trajectories", run="failing", step=5, rollout=503)
    opened_page.button(key="step-chevron_right").click().run()

    assert get_listed_rollouts(opened_page)[0] == 600
    assert "rollout" not in opened_page.query_params


def test_step_before_fork_points_to_parent(app):
    assert "are in the parent, failing" in get_text(app("trajectories", run="fixed", step=4))


def test_finding_leads_to_its_token_and_to_prefilled_fork(app):
    opened_page = app("diagnosis", run="failing")
    suspect = get_link_targets(opened_page, "trajectories")[0]
    remedy = get_link_targets(opened_page, "launch")[0]

    assert "padding trained" in get_text(app("trajectories", **suspect))
    assert app("launch", **remedy).selectbox(key="link-checkpoint").value == 10


def test_console_distinguishes_null_from_nan_and_unions_runs(app):
    opened_page = app("sql", run="failing", query="FROM (VALUES ('nan'::DOUBLE), (NULL)) t(x)")
    column = opened_page.dataframe[0].value["x"]
    assert (column[0], column.isna().tolist()) == ("NaN", [False, True])

    opened_page.multiselect(key="sql-runs").select("fixed")
    opened_page.text_area(key="sql").set_value("SELECT run_name FROM run ORDER BY 1").run()
    assert opened_page.dataframe[0].value["run_name"].tolist() == ["failing", "fixed"]

    opened_page.text_area(key="sql").set_value("DROP VIEW steps").run()
    assert "is read-only" in get_text(opened_page)
