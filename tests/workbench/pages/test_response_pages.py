"""The Behavior and Import pages."""

import random

import pytest

from rollscope import Recorder
from store import Run
from tests.workbench.page_driver import get_link_targets, get_markup, get_text

MARKUP = "<img src=x onerror=alert(1)>"


def test_behaviors_link_to_rollouts_and_are_escaped(app, tmp_path):
    rng = random.Random(0)
    with Recorder(tmp_path / "habit") as recorder:
        for step in range(1, 13):
            has_behavior = [rng.random() < step / 12 for _ in range(32)]
            batch = [
                {
                    "prompt": str(n // 4),
                    "response": f"Surely {MARKUP}" if on else "No",
                    "reward": on,
                }
                for n, on in enumerate(has_behavior)
            ]
            recorder.log_step(step, rollouts=batch)
    opened_page = app("behaviour", run="habit", pattern="sure+ly")

    assert "A response matches sure+ly rises" in get_text(opened_page)
    assert "The reward favors it: +1 compared with other responses" in get_text(opened_page)
    assert get_link_targets(opened_page, "trajectories")[0]["step"] == 12
    assert MARKUP in get_text(opened_page) and "<img" not in get_markup(opened_page)
    assert "is not a valid regular expression" in get_text(
        app("behaviour", run="habit", pattern="(sure")
    )
    assert "no responses" in get_text(app("behaviour", run="bare"))


@pytest.mark.slow
def test_pasted_log_is_imported_and_its_mapping_corrected(app, tmp_path):
    opened_page = app("importing")
    opened_page.text_area[1].set_value("step,avg_reward,points\n1,7,0.1\n2,7,0.2\n3,7,0.3")
    opened_page.button[0].click().run()
    assert "avg_reward is reward" in get_text(opened_page)

    opened_page.selectbox[0].set_value("points").run()
    next(button for button in opened_page.button if "again" in button.label).click().run()

    assert list(Run(tmp_path / "pasted").signals()["reward"]) == [0.1, 0.2, 0.3]
