import re
import time

import pandas as pd
import pytest

from diagnosis.analyses.time import apportion_time
from store import Run
from store.read import liveness
from tests.records import make_step, start_run
from tests.workbench.episodes import READ, write_agent_run
from tests.workbench.page_driver import get_figures, get_link_targets, get_markup, get_text
from workbench.analysis import step_time


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    return write_agent_run(tmp_path_factory.mktemp("agents") / "agent")


@pytest.fixture
def visit(app, agent, monkeypatch):
    monkeypatch.setattr("sys.argv", ["app.py", str(agent.parent)])
    return lambda page, **params: app(page, run="agent", **params)


def test_episode_shows_its_turns_passages_and_staleness(visit):
    page = visit("trajectories", step=4, rollout=400)
    page_text = get_text(page)

    assert "Turn 0 malformed 1 s · policy version 1 · reward -0.1" in page_text
    assert "Turn 2 answer 1 s · policy version 2" in page_text
    assert re.search(r"query who .* 250 ms 1 Decoy 0.91 2 <img.* ★ gold 0.85", page_text)
    assert "staleness 2 gold hits 1 ground truth London" in page_text
    assert (
        f"hmm 2 observation tokens search[ who ] {READ} observation tokens ★ finish[ London ]"
    ) in page_text
    assert "<img" not in get_markup(page)


def test_stepping_through_turns(visit):
    page = visit("trajectories", step=4, rollout=400, turn=0, position=1)
    assert "Token 1 No observation not trained SQL kl – logp_sampler – logp_old –" in get_text(page)

    page.button(key="turn-next").click().run()

    assert (page.query_params["turn"], "position" in page.query_params) == ("1", False)
    assert "Ada was born in London." in get_text(page)
    assert "Turn 0" not in get_text(page)
    assert get_markup(page).count('class="token observed"') == READ
    policy = get_figures(page)[0]["data"][0]
    assert (policy["x"][0], policy["y"][3:]) == (3, [None] * READ)


def test_validation_and_failed_episodes(visit):
    held_out = get_text(visit("trajectories", split="eval", turn=99))
    assert "★ gold" in held_out
    assert "staleness" not in held_out
    failed_page = visit("trajectories", step=4, rollout=403)
    assert "A search failed No answer." in get_text(failed_page)
    assert re.search("call tool <img.* failed .* Oh <img", get_text(failed_page))
    assert "<img" not in get_markup(failed_page)


def test_only_the_token_that_ended_a_response_is_marked_as_its_stop(app):
    page = app("trajectories", run="failing", step=5)

    assert set(re.findall(r'class="token stop[^>]*>([^<]*)', get_markup(page))) == {"."}


def test_wait_time_is_split_by_the_awaited_phases(agent):
    categories = step_time.read_step_times(Run(agent)).categories

    assert categories.index.tolist() == [1, 2, 3, 4]
    assert categories.loc[1][categories.loc[1] > 0].to_dict() == {
        **{"queueing": 4.5, "retrieval": 1.5, "reward": 1.5, "discarded": 2.5},
        **{"training": 4.0, "sync": 0.5, "other": 0.25},
    }


def test_discarded_time_is_computed_per_phase_and_sums_to_total():
    phases = pd.DataFrame({"generate": 10.0, "tools": 4.0, "wait": [0.0, 3.0]}, [1, 2])
    shares = {"generate": 5.0, "dropped_generate": 4.0, "tools": 2.0, "dropped_tools": 0.5}

    categories = apportion_time(phases, pd.DataFrame(shares, [1]), pd.Series(dtype=float))

    columns = ["generation", "retrieval", "discarded", "queueing"]
    assert categories[columns].to_numpy().tolist() == [[2, 3, 9, 0], [10, 4, 0, 3]]
    assert categories.sum(axis=1).tolist() == phases.sum(axis=1).tolist()


def test_timeline_links_to_slowest_rollout(visit):
    page = visit("timing")
    page.button(key="slowest-step").click().run()
    links = get_link_targets(page, "trajectories")

    assert [link["rollout"] for link in links if "turn" not in link] == [301, 303, 300, 302]
    assert "Excludes 60 s of startup" in get_text(page)
    for span in ("Turn 1: generation, 4.75 s", "Turn 1: retrieval, 250 ms", "failed search, 2 s"):
        assert span in get_markup(page)
    assert {"run": "agent", "step": 3, "rollout": 301, "turn": 1} in links


def test_phase_color_is_the_same_in_every_run(app, agent, root, monkeypatch):
    monkeypatch.setattr("sys.argv", ["app.py", str(agent.parent), str(root)])
    first, second = (
        {bar["name"]: bar["marker"]["color"] for bar in get_figures(app(page, run=run))[-1]["data"]}
        for page, run in (("overview", "failing"), ("timing", "agent"))
    )

    assert list(first).index("other") != list(second).index("other")
    assert first["other"] == second["other"]


def test_live_run_shows_its_open_phase_and_counts(app, tmp_path):
    with start_run(tmp_path / "live") as writer:
        writer.commit_steps(make_step(1))
        writer.set_phase(2, "wait")
        writer.set_counts(2, accepted=5, rejected=3, running=16)
        while liveness.read_live_heartbeat(writer.path).accepted is None:
            time.sleep(0.05)

        page_text = get_text(app("timing", run="live"))

    assert re.search("Step 2: wait for .* 5 accepted, 3 rejected, 16 running", page_text)
