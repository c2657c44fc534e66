"""Navigation: filters, detail panels, imported runs, and the SQL of charts."""

import html
import re
import sys
from types import SimpleNamespace
from urllib.parse import parse_qs

import numpy as np
import pandas as pd
import pytest

from diagnosis import Finding, diagnose
from store import Run
from tests.records import make_step, write_run
from tests.workbench.page_driver import (
    get_figures,
    get_link_targets,
    get_markup,
    get_text,
    visit_page,
)
from workbench.analysis import onset_order, rollout_search, run_groups
from workbench.jobs import job_set
from workbench.render import chart_sql
from workbench.server.workspace import SAMPLES


def get_linked_queries(page):
    links = re.findall(r'href="sql\?(.*?)"', get_markup(page))
    return [parse_qs(html.unescape(link))["query"][0] for link in links]


@pytest.mark.parametrize(
    ("view", "rollouts"),
    [({"lowest": 2, "highest": 3.5}, [502, 503]), ({"ended": "stop", "find": "needle"}, [502])],
)
def test_filters_apply_to_list_sql_and_step_counts(app, root, view, rollouts):
    page = app("trajectories", run="failing", step=5, **view)
    step_counts, listed_rows = (
        Run(root / "failing").query(sql) for sql in get_linked_queries(page)[:2]
    )

    assert (
        sorted({t["rollout"] for t in get_link_targets(page, None) if "rollout" in t}) == rollouts
    )
    assert listed_rows["rollout_id"].tolist() == rollouts
    assert (
        get_figures(page)[0]["data"][0]["y"]
        == step_counts["matches"].tolist()
        == [len(rollouts)] * 30
    )


@pytest.mark.parametrize(
    ("sought", "results"),
    [("LM WAS", [1, 2]), (" fi", [0]), ("s", [2, 4]), (".", []), ("", [])],
)
def test_search_marks_overlapping_tokens(sought, results):
    tokens = [{"text": text} for text in (" Fi", "lm", " was", None, " so")]
    marked_tokens = rollout_search.mark_matches(tokens, sought)

    assert [index for index, token in enumerate(marked_tokens) if token.get("found")] == results
    assert not any("found" in token for token in tokens)  # They are shared through the cache.


@pytest.fixture
def sample(monkeypatch, listen_on):
    listen_on("127.0.0.1")
    monkeypatch.setattr("sys.argv", ["app.py", str(SAMPLES)])
    return visit_page


def test_search_selects_its_first_match(sample):
    page = sample("trajectories", run="negative-kl", step=30, find="quite clever")

    assert re.findall(r'class="token found selected"[^>]*>([^<]*)', get_markup(page)) == [" quite"]


def test_unavailable_replay_lists_available_steps(sample):
    page = sample("replay", run="gradient-blowup", step=1)

    assert "You can replay step 14 and later." in get_text(page)


def test_search_text_is_escaped_in_sql(app):
    page = app("trajectories", run="failing", find="') OR true --{}\0")

    assert "0, in 0 of 30 steps" in get_text(page) and "No rollout matches" in get_text(page)


def test_chart_sql_returns_the_plotted_values(app, root):
    page, run = app("diagnosis", run="failing", look="kl"), Run(root / "failing")
    answers = [run.query(sql) for sql in get_linked_queries(page)]
    roles = next(answer for answer in answers if "role" in answer)
    bars = next(t for f in get_figures(page) for t in f["data"] if t.get("name") == "padding")

    assert len(answers) == len(get_figures(page))
    assert get_figures(page)[0]["data"][0]["y"] == answers[0]["value"].tolist()
    assert bars["y"] == pytest.approx(roles.query("role == 'padding'")["kl"].tolist())


def test_chart_queries_run_on_a_sample():
    run = Run(SAMPLES / "starvation")
    for sql in (
        *(chart_sql.PHASES, chart_sql.ZERO_VARIANCE_GROUPS, chart_sql.PASS_RATES),
        *(
            chart_sql.build_grad_norms_query("layer"),
            chart_sql.build_tokens_query(False, 1, 0),
            chart_sql.build_turns_query(1),
        ),
    ):
        assert run.rows(sql), sql


def test_signals_are_ordered_by_onset():
    steps, rng = np.arange(1, 61), np.random.default_rng(0)
    jumps = {"late": (steps >= 34) * 5.0, "early": (steps == 28) * -5.0, "still": 0.0 * steps}
    jumps["broken"] = np.where(steps >= 40, np.nan, 0.0)
    signals = {name: pd.Series(1 + j + rng.normal(0, 0.1, 60), steps) for name, j in jumps.items()}

    results = [(jump.name, jump.step) for jump in onset_order.find_jumps(signals, 34)]

    assert results == [("early", 28), ("late", 34), ("broken", 40)]


def test_before_and_after_open_on_both_sides_of_the_onset(app):
    page = app("diagnosis", run="failing", look="texts")
    steps = [page.selectbox(key=f"link-{side}").value for side in ("before", "after")]

    assert steps == [15, 30]
    assert {15, 30} <= {target["step"] for target in get_link_targets(page, "trajectories")}


@pytest.mark.parametrize(
    ("run", "look", "expected"),
    [
        ("failing", "reward", "Highest-reward responses at step 30"),
        ("failing", "order", "16 KL to the reference (k1) ? from 0.75 to -5.25"),
        ("imported", "groups", "Preview a filter"),
        ("imported", "kl", "No tokens are recorded"),
        ("imported", "gradient", "no gradient norms"),
        ("bare", "texts", "no rollouts"),
        ("bare", "reward", "no reward"),
    ],
)
def test_detail_panels_show_available_data(app, run, look, expected):
    assert expected in get_text(app("diagnosis", run=run, look=look))


def test_external_trainer_fixes_have_no_fork_link(app):
    page = app("diagnosis", run="imported", look="groups")

    assert "Suggested fixes" in get_text(page)
    assert not get_link_targets(page, "launch") and not get_link_targets(page, "experiments")
    assert "open-fork" not in [button.key for button in page.button]


def test_import_plots_source_metrics_and_reports_skipped_data(app):
    page = app("overview", run="bare")
    (chart,) = get_figures(page)

    assert chart["data"][0]["x"] == [700, 800] and chart["layout"]["xaxis"]["range"][0] > 690
    assert "their.log" in get_text(page) and "skipped.torn lines: 3" in get_text(page)


def test_step_range_restores_downsampled_points(app, monkeypatch):
    monkeypatch.setattr("workbench.render.charts.MAX_POINTS", 10)
    page = app("overview", run="failing", signals="reward", **{"from": 7, "to": 11})

    assert get_figures(page)[0]["data"][0]["x"] == [7, 8, 9, 10, 11]


def test_sweep_counts_its_runs_once_there_is_one(app):
    assert "Nothing to sweep yet" in get_text(app("experiments", mode="sweep"))
    assert " 1 run " in get_text(app("experiments", mode="sweep", seed_list="4"))


@pytest.mark.parametrize("sample", ["starvation", "gradient-blowup", "sentiment-a2c"])
def test_failing_sample_links_to_tokens_and_fix(app, monkeypatch, sample):
    monkeypatch.setattr("sys.argv", ["app.py", str(SAMPLES / sample)])
    results = get_link_targets(app("diagnosis", look="order"), "trajectories")

    page = app("trajectories", **next(target for target in results if "finding" in target))

    assert re.search('class="token[^"]* selected', get_markup(page))
    assert "=" in get_link_targets(page, "launch")[0]["set"]


def test_only_runs_with_seeds_are_grouped_and_only_differences_are_named():
    properties = {"a": {"seed": 0, "lr": 1, "top_k": 5}, "b": {"seed": 1, "lr": 1, "top_k": 5}}
    properties |= {"c": {"seed": 0, "lr": 2, "top_k": 5}, "log": {}, "other log": {}}

    groups = [(group.label, group.differences) for group in run_groups.group_runs(properties, None)]

    assert groups == [("a and 1 more", {}), ("c", {"lr": (1, 2)}), ("log", {}), ("other log", {})]


def test_sweep_is_one_row_until_list_is_filtered(app, tmp_path):
    job_set.create_job_set(tmp_path / "grid", [], job_set.Resources())
    for name in ("cell-a", "cell-b"):
        write_run(tmp_path / "grid" / name, [make_step(1)])
    page = app("runs")

    assert "sweep of 2 runs" in get_text(page) and "cell-a" not in get_text(page)
    assert get_link_targets(page, "experiments") == [{"folder": str(tmp_path / "grid")}]
    assert len(get_link_targets(app("runs", search="cell"), "overview")) == 2


def test_partially_copied_run_is_listed_with_its_error(app, tmp_path):
    (tmp_path / "half/checkpoints/step-1").mkdir(parents=True)
    (tmp_path / "half/checkpoints/step-1/checkpoint.json").write_text("{}")

    assert "has checkpoints but no run.duckdb" in get_text(app("runs"))


def test_stale_link_reports_the_fallback(app):
    assert "9999 does not match the filters" in get_text(
        app("trajectories", run="failing", rollout=9999)
    )
    assert "no checkpoint at step 17" in get_text(
        app("launch", mode="fork", run="failing", checkpoint=17)
    )


def test_launch_rejects_missing_data_file(app):
    page = app("launch", set="data.path=nowhere.csv")

    assert "nowhere.csv does not exist" in get_text(page)
    assert next(button for button in page.button if button.label == "Start the run").disabled


def test_consequence_forks_from_before_its_root_cause(root, monkeypatch):
    """The run has checkpoints at 10, 20 and 30, and the consequence begins after the second."""
    cause = Finding("starvation", "warning", 15, 30, "Starved.")
    consequence = Finding("stall", "critical", 25, 30, "Stalled.")
    rules = [
        SimpleNamespace(name=f.rule, check=lambda _, f=f: f, judges_training=True)
        for f in (cause, consequence)
    ]
    monkeypatch.setattr(sys.modules[diagnose.__module__], "RULES", rules)

    results = diagnose(Run(root / "failing")).findings

    assert [(f.follows, f.clean_checkpoint) for f in results] == [(None, 10), ("starvation", 10)]
