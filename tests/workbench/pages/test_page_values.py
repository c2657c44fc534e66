"""Values and labels that pages and reports must get right."""

import re
import shutil

import pytest

from rollscope import InputError
from rollscope.records import Attempt, RunHeader, StepRecord
from store import Recorder, Run
from store.read import queries
from store.sql import console
from store.write.writer import RunWriter
from tests.workbench import episodes, stores
from tests.workbench.importers import logs
from tests.workbench.page_driver import get_text
from workbench.analysis import behavior_view, rollout_search
from workbench.analysis.fault_fixes import diagnose_with_fault_fixes
from workbench.cli.import_command import build_import_options
from workbench.importers.pipeline import import_run
from workbench.reports import html_report, markdown_report
from workbench.server.workspace import SAMPLES


def import_files(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    import_run([tmp_path / name for name in files], tmp_path / "theirs", build_import_options())
    return Run(tmp_path / "theirs")


def record_responses(path, responses):
    with Recorder(path) as recorder:
        for step in (1, 2):
            rollouts = [{"prompt": "q", "response": text, "reward": 1} for text in responses]
            recorder.log_step(step, rollouts=rollouts)
    return Run(path)


def count_matches(run, search):
    scope = queries.RolloutFilter(search=search)
    total = rollout_search.count_matches_by_step(run, rollout_search.RolloutSearch(scope)).sum()
    assert len(queries.list_rollouts(run, scope)) == total
    return total


def test_patterns_and_searches_ignore_the_observations_of_turns(tmp_path):
    episodes.write_agent_run(tmp_path / "agent")
    run = Run(tmp_path / "agent")

    assert behavior_view.track_pattern(run, "word word").fractions.max() == 0
    assert behavior_view.track_pattern(run, r"search\[who").fractions.min() == 1
    assert count_matches(run, "word word") == 0 < count_matches(run, "search[who")


def test_patterns_and_searches_ignore_tagged_tool_output(tmp_path):
    passage = f"{'a ' * 400}<information>{'Paris. ' * 400}</information> Lyon"
    run = record_responses(tmp_path / "run", [passage, "Paris"])

    output = behavior_view.track_pattern(run, "paris")
    assert output.fractions.tolist() == [0.5, 0.5]
    assert count_matches(run, "paris") == 2
    assert "Paris" not in behavior_view.track_pattern(run, "lyon").examples[0].text


def test_patterns_may_have_backreferences_and_lookarounds(tmp_path):
    run = record_responses(tmp_path / "run", ["very very good", "very good", "bad", "so so"])

    assert behavior_view.track_pattern(run, r"\b(\w+) \1\b").fractions.tolist() == [0.5, 0.5]
    assert behavior_view.track_pattern(run, r"(?<=very )good").fractions.tolist() == [0.5, 0.5]
    with pytest.raises(InputError, match="not a valid regular expression"):
        behavior_view.track_pattern(run, "(a")


def test_catastrophic_backtracking_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.analysis.pattern_matching.TIMEOUT_SECONDS", 0.5)
    run = record_responses(tmp_path / "run", ["a" * 80 + "!"])

    with pytest.raises(InputError, match="did not finish"):
        behavior_view.track_pattern(run, r"^(a+)+\1$")


@pytest.mark.slow
def test_behavior_page_agrees_with_reward_hacking_finding(app, tmp_path):
    shutil.copytree(SAMPLES / "reward-hacking", tmp_path / "hack")
    card = get_text(app("behaviour", run="hack")).partition("A response repeats words")[2][:250]

    assert "The reward favors it: +0.24" in card and "reward hacking" in card


@pytest.mark.slow
def test_failed_similarity_search_keeps_page_and_names_no_flag(app, tmp_path, monkeypatch):
    def raise_input_error(command):
        raise InputError("Give --text, or the --rollout of a response that is not empty.")

    monkeypatch.setattr("workbench.jobs.subcommands.run_json_command", raise_input_error)
    record_responses(tmp_path / "run", ["yes", "no"])
    view = app("behaviour", run="run", pattern="yes")
    view.text_input[1].set_value("99")
    output = get_text(
        next(button for button in view.button if button.label == "Find").click().run()
    )

    assert "A response matches yes" in output and "Give a text, or the rollout number of" in output


@pytest.mark.slow
def test_rollout_kl_is_same_in_kl_split(app, root):
    (row,) = Run(root / "failing").rows("SELECT kl FROM rollouts WHERE rollout_id = 3000")
    output = get_text(app("diagnosis", run="failing", look="kl", step=30))
    cells = re.search(r"Rollout KL Contribution Tokens.*? 3000 (\S+) (\S+)", output)

    assert cells and float(cells[1]) == pytest.approx(row["kl"], rel=0.01)
    assert float(cells[2]) == pytest.approx(row["kl"] / 4, rel=0.01)


def test_moved_run_uses_its_directory_name_in_sql_and_reports(tmp_path):
    for name in ("first", "other"):
        stores.write_scripted_run(tmp_path / name, [1])
    moved_path = (tmp_path / "first").rename(tmp_path / "moved")

    answer = console.run_query(
        [moved_path, tmp_path / "other"], "SELECT DISTINCT run_name FROM signals"
    )
    assert sorted(answer.rows) == [("moved",), ("other",)]
    assert "<h1>moved</h1>" in html_report.render_html(Run(moved_path), [])


def test_default_query_includes_imported_kl(tmp_path):
    run = import_files(tmp_path, {"a.log": logs.make_trl_log([1], kl=0.375)})

    assert 0.375 in run.rows(next(iter(console.EXAMPLES.values())))[0].values()


def test_curves_allow_a_metric_that_a_step_repeats(tmp_path):
    with RunWriter(tmp_path / "run") as writer:
        writer.create_run(RunHeader("run", {}, "trl"), Attempt(0, {}))
        writer.commit_steps(StepRecord(1, metrics={"epoch": 0.5, "loss": 2.0}))
        writer.commit_steps(StepRecord(2, metrics={"epoch": 1.0, "loss": 1.0}))
        writer.commit_steps(StepRecord(2, metrics={"epoch": 1.0, "train_loss": 1.5}, taken=False))

    assert Run(tmp_path / "run").curves("metrics")["epoch"].to_dict() == {1: 0.5, 2: 1.0}


def test_report_has_its_source_and_mapping_and_log_scale_for_spikes(tmp_path):
    log = logs.make_verl_log([1], actor__grad_norm=1.0) + logs.make_verl_log(
        [2], actor__grad_norm=100.0
    )
    run = import_files(tmp_path, {"job.log": log + logs.make_verl_log([3], actor__grad_norm=1e4)})
    html = html_report.render_html(run, [])
    markdown = markdown_report.render_markdown(
        run.info(), queries.read_overview(run), diagnose_with_fault_fixes(run), []
    )

    for report in (html, markdown):
        assert "verl from job.log (console)" in report and "reward = critic/score/mean" in report
    points = re.search(r'log scale.*?points="(.*?)"', html)
    assert points and [float(p.split(",")[1]) for p in points[1].split()[:3]] == [90, 48, 6]


@pytest.mark.slow
def test_pages_count_the_groups_that_verl_evicted(app, tmp_path):
    log = logs.make_verl_log([1], training__filter_groups__evicted_samples=6.0)
    import_files(tmp_path, {"job.log": log, "1.jsonl": logs.verl_dump(1, [0, 0, 1, 1])})

    page_text = get_text(app("trajectories", run="theirs"))
    assert "6 dropped groups" in page_text and "0 dropped" not in page_text
    assert "No group has zero reward variance" not in get_text(
        app("diagnosis", run="theirs", look="groups")
    )


@pytest.mark.slow
def test_live_overview_keeps_its_default_signals(app, tmp_path):
    constant = dict.fromkeys(("reward", "kl", "grad_norm", "entropy", "eval_reward"), 1.0)
    constant |= dict.fromkeys(("staleness", "value_loss", "sampler_gap", "policy_loss"), 1.0)
    with RunWriter(tmp_path / "live") as writer:
        writer.create_run(RunHeader("live", stores.make_config()), Attempt(0, stores.make_config()))
        writer.commit_steps(StepRecord(1, signals=constant))
        view = app("overview", run="live")
        before = view.multiselect(key="link-signals").value
        writer.commit_steps(StepRecord(2, signals=constant | {"policy_loss": 2.0}))

        assert "step 2" in get_text(view.run())
        assert view.multiselect(key="link-signals").value == before
