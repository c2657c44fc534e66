"""The Diagnosis and Replay pages, on one real run."""

from dataclasses import replace

import pytest

from rollscope import InputError
from store import replays
from tests import tiny_models
from tests.trainer_harness import GRPO, TrainerHarness, read_column
from tests.workbench.page_driver import (
    get_figures,
    get_link_targets,
    get_markup,
    get_text,
    visit_page,
)
from trainer.replay.runner import run_replay
from workbench.jobs import replay_job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("real")
    (directory / "rows.txt").write_text("<a>\n<b>\nab\ncd")
    settings = f"{GRPO} advantage.std=none data.path={directory}/rows.txt steps=12"
    settings += f" reward.function={tiny_models.__name__}:has_a_letter checkpoint.every_steps=4"
    return TrainerHarness(tiny_model, directory)(
        f"{settings} faults.outlier_reward=900 faults.from_step=10"
    )


@pytest.fixture
def page(run, monkeypatch, listen_on):
    listen_on("127.0.0.1")
    monkeypatch.setattr("sys.argv", ["app.py", str(run.path.parent)])
    return lambda name, **params: visit_page(name, run="run", **params)


def test_finding_links_to_replay_and_fork(page):
    opened_page = page("diagnosis")
    assert "last checkpoint before onset: step 8" in get_text(
        opened_page
    ) and "reward-outlier" in get_text(opened_page)
    assert get_link_targets(opened_page, "replay")[0] == {"run": "run", "step": 10}
    assert {target["checkpoint"] for target in get_link_targets(opened_page, "launch")} == {8}


def test_kl_bars_equal_recorded_kl(page, run):
    charts = get_figures(page("diagnosis", look="kl"))
    (bars,) = [trace for chart in charts for trace in chart["data"] if trace["type"] == "bar"]
    assert bars["y"] == pytest.approx(run.signals()["kl"].tolist(), abs=1e-6)


def test_filter_preview_and_prompt_escaping(page):
    opened_page = page("diagnosis", look="groups", filter="top_k", value="0.25")
    assert "groups kept 25%" in get_text(opened_page)
    assert "&lt;a&gt;" in str(get_figures(opened_page)) and "<a>" not in str(
        get_figures(opened_page)
    )
    assert "at most 1" in get_text(page("diagnosis", look="groups", filter="top_k", value="7"))


def test_thresholds_are_applied_or_rejected(page):
    assert "reward-outlier" in get_text(error_page := page("diagnosis", thresholds="nothing=1"))
    assert "not a threshold" in get_text(error_page)
    lenient = page("diagnosis", thresholds="gradient_blowup.critical=1e9")
    assert "critical Gradient blowup" in get_text(error_page)
    assert "warning Gradient blowup" in get_text(lenient)


def test_replay_starts_on_click_and_ranks_rollouts(page, run, monkeypatch):
    def replay_in_process(run, update, without, *_):
        return run_replay(run, update.step, update.model, update.update_index, without or None)

    monkeypatch.setattr(replay_job, "run_replay", replay_in_process)
    opened_page = page("replay")
    assert "Step 10 has not been replayed" in get_text(opened_page)
    opened_page.button(key="replay").click().run()
    (outlier_id,) = read_column(run, "SELECT rollout_id FROM rollouts WHERE reward = 900")
    assert not opened_page.exception and f"Rollout {outlier_id} contributes" in get_text(
        opened_page
    )
    assert get_link_targets(opened_page, "trajectories")[0] == {
        "run": "run",
        "step": 10,
        "rollout": outlier_id,
    }
    assert "background-color" in get_markup(opened_page)


@pytest.mark.long
def test_replay_process_reports_progress_result_and_error(run):
    update, messages = replays.select_update(run, 7, None, None), []

    result = replay_job.run_replay(run, update, [], messages.append)

    assert result.step == 7 and "Replaying step 6." in messages
    with pytest.raises(InputError, match=r"^The run has steps 1 to 12"):
        replay_job.run_replay(run, replace(update, step=999), [], messages.append)
