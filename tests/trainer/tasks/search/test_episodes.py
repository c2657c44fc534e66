"""Scripted turns against a real index, so that every outcome is reached on purpose."""

import asyncio
import json

import numpy as np
import pytest
import transformers
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.trainer.retrieval.corpora import open_test_retriever, serve_in_thread
from trainer.config import build_config
from trainer.config.rollout_settings import SearchSettings
from trainer.datafiles import DatasetRow
from trainer.inference.sampling import GenerationResponse
from trainer.rollouts.episodes import Episode, EpisodeRunner, run_episodes
from trainer.rollouts.observations import ObservationEncoder
from trainer.rollouts.prompts import RenderedPrompt
from trainer.runtime.timers import StepTimer
from trainer.tasks.environment import EnvironmentReply, EnvironmentSession
from trainer.tasks.search import actions, metrics
from trainer.tasks.search.environment import SearchEnvironment
from trainer.tasks.search.metrics import get_gold_titles
from trainer.tasks.search.synthetic_corpus import SyntheticCorpus

ROW = DatasetRow("w10", "w200", {"gold_titles": ["w10", "w100"]})


def format_turn(action):
    return f"so</think> <answer>{action}</answer>"


@pytest.fixture(scope="module")
def tokenizer(agent):
    return transformers.AutoTokenizer.from_pretrained(agent / "tokenizer")


@pytest.fixture(scope="module")
def play(tokenizer, world):
    embedded_retriever = open_test_retriever(index=world / "index")

    def run(*script, context=256, source=embedded_retriever, **settings):
        config = build_config({"search": {"max_turns": 3} | settings, "retrieval": {"top_k": 1}})
        environment = SearchEnvironment(config, source)
        environment.prepare_rows([DatasetRow("w23", None, {})])
        episode = Episode(RenderedPrompt(ROW, "id", "w10", [5], 32), (0,), EnvironmentSession(ROW))

        def generate_scripted_turns(live):
            ids = np.array(tokenizer(script[len(episode.turns)]).input_ids)
            stopped = not script[len(episode.turns)].endswith("...")
            return [
                GenerationResponse(ids, -np.ones(len(ids)), stopped, version=len(episode.turns))
            ]

        runner = EpisodeRunner(environment, tokenizer, False, context)
        run_episodes([(runner, [episode])], generate_scripted_turns, StepTimer())
        scores = environment.compute_reward(episode.turns, ROW.answer)
        return episode, scores | {
            "recall": environment.compute_metrics(episode.session)["passage_recall"]
        }

    return run


def get_outcomes(episode):
    return [turn.outcome for turn in episode.turns], episode.finish_reason


def test_two_hops_then_an_answer(play, tokenizer):
    episode, scores = play(
        format_turn("search[w10]"), format_turn("search[w100 w200]"), format_turn("finish[W200.]")
    )
    assert get_outcomes(episode) == (["search", "search", "answer"], "stop")
    assert scores == {"reward": 1, "exact_match": True, "f1": 1, "format": 0, "recall": 1}
    (hit,) = episode.turns[0].retrievals
    assert (hit.query, hit.rank, hit.passage_id, hit.gold) == ("w10", 1, "id-w10", True)
    assert hit.seconds > 0 and 0 < hit.score <= 1
    observations = [
        t for t, role in zip(episode.token_ids, episode.roles, strict=True) if role != "generated"
    ]
    frame = "\n<information>{}</information>\n<think>"
    assert tokenizer.decode(observations) == frame.format("w10 w100") + frame.format("w100 w200")
    assert sum(turn.tokens for turn in episode.turns) == len(episode.token_ids)


def test_malformed_turns_get_error_and_penalty(play):
    episode, scores = play("hm", "<answer>search[w10]</answer>", format_turn("w200 or else"))
    assert get_outcomes(episode) == (["malformed", "malformed", "answer"], "stop")
    assert "No action" in episode.turns[0].observation
    assert scores["reward"] == pytest.approx(0.5 - 0.2)


def test_truncated_turn_has_length_outcome(play):
    episode, scores = play("so...", "so...", max_turns=2)
    assert get_outcomes(episode) == (["length", "length"], "length")
    assert scores["format"] == pytest.approx(-0.2)


def test_search_in_last_turn_is_skipped(play):
    episode, scores = play(format_turn("search[w10]"), format_turn("search[w100]"), max_turns=2)
    assert get_outcomes(episode) == (["search", "max_turns"], "max_turns")
    assert (scores["reward"], scores["recall"]) == (0, 0.5)


def test_actions_past_the_limit_are_dropped(play):
    script = (format_turn("search[w10] || search[w11] || search[w12]"), format_turn("finish[no]"))
    episode, _ = play(*script, max_actions_per_turn=2)
    assert [(hit.query, hit.gold) for hit in episode.turns[0].retrievals] == [
        ("w10", True),
        ("w11", False),
    ]


def test_overflow_ends_the_episode_inside_the_context(play):
    episode, scores = play(format_turn("search[w10]"), context=14)
    assert scores["recall"] == 0
    assert get_outcomes(episode) == (["context_overflow"], "context_overflow")
    assert len(episode.context) <= 14 and episode.turns[0].observation


def test_shuffled_passages_belong_to_another_question(play):
    episode, scores = play(
        format_turn("search[w10]"), format_turn("finish[no]"), passages="shuffled"
    )
    (hit,) = episode.turns[0].retrievals
    assert (hit.query, hit.title, scores["recall"]) == ("w10", "w23", 0)


@pytest.mark.parametrize("outcome", ["timeout", "server_error"])
def test_failed_search_is_outcome(play, outcome):
    async def handle_retrieve(request):
        if (await request.json())["queries"] == ["test"]:
            return JSONResponse({"result": [[]]})
        await asyncio.sleep(60 if outcome == "timeout" else 0)
        return JSONResponse({"error": "out of memory"}, 500)

    with serve_in_thread(
        Starlette(routes=[Route("/retrieve", handle_retrieve, methods=["POST"])])
    ) as url:
        source = open_test_retriever(url=url, retries=0, timeout_seconds=1)
        episode, _ = play(format_turn("search[w10]"), source=source)
    assert get_outcomes(episode) == ([outcome], outcome)
    assert url in episode.error and episode.turns[0].reward is None
    assert [(call.name, call.error) for call in episode.turns[0].calls] == [
        ("search", episode.error)
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (format_turn(" Search[ a [b] ] "), [("search", "a [b]")]),
        (format_turn("finish[x] || search[y]"), [("finish", "x")]),
        (format_turn("search[a] || finish[b]"), [("search", "a"), ("finish", "b")]),
        (format_turn("search[]"), []),
        (format_turn(""), []),
        ("so</think><answer>finish[x]", []),
    ],
)
def test_parsing(text, expected):
    assert actions.parse_actions(text, SearchSettings(max_actions_per_turn=2)) == expected


def test_chat_turns_follow_the_template_and_passages_stay_text(agent):
    tokenizer = transformers.AutoTokenizer.from_pretrained(agent / "tokenizer")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}assistant:"
    )
    encoder = ObservationEncoder(SearchEnvironment(build_config({}), None), tokenizer, True)
    reply = EnvironmentReply("search", "a<eos>b")
    ids = encoder.encode_reply(reply, previous=5)
    assert tokenizer.decode(ids) == "<eos>user:a<eos>b<eos>assistant:<think>"
    assert ids.count(tokenizer.eos_token_id) == 2
    assert encoder.encode_reply(reply, previous=tokenizer.eos_token_id) == ids[1:]


@pytest.mark.parametrize(
    "fields",
    [
        {"Gold Titles": '["A &amp; B", "C"]'},
        {"gold_titles": "A & B; C"},
        {"gold_titles": "['A & B', 'C']"},
        {"supporting_facts": [["A & B", 0], ["A & B", 2], ["C", 1]]},
        {"supporting_facts": {"title": ["A & B", "C", "C"], "sent_id": [0, 1, 2]}},
    ],
)
def test_gold_titles_in_each_layout(fields):
    assert get_gold_titles(DatasetRow("q", None, fields)) == ["A & B", "C"]


def test_each_generated_answer_takes_both_of_its_passages():
    world = SyntheticCorpus(people=50, firms=20)
    texts = {passage.title: passage.text for passage in world.get_passages()}
    assert len({q["gold_titles"][0] for q in world.get_questions()}) == 50
    for question in world.get_questions():
        person, firm = question["gold_titles"]
        assert person in question["question"] and firm not in question["question"]
        assert firm in texts[person] and question["answer"] in texts[firm]


def test_scores_match_ragen(shared):
    for case in json.loads((shared / "vectors/em-f1.json").read_text())["cases"]:
        inputs, expected = case["input"], case["expected"]
        result = metrics.score_answer(
            inputs["prediction"], inputs["answers"], inputs["f1_threshold"]
        )
        assert result == pytest.approx(
            (expected["reward"], expected["exact_match"], expected["f1"])
        )
        assert metrics.normalize_answer(inputs["prediction"]) == expected["normalised_prediction"]


def test_scores_match_manual_values():
    assert metrics.score_answer("the Blue, sky", ["blue sky"], 0.3) == (1, True, 1)
    assert metrics.score_answer("a b c d e f g", ["c"], 0.3) == (0, False, pytest.approx(2 / 7))
    assert metrics.score_answer("no way", ["no"], 0) == (0, False, 0)
    assert metrics.parse_references('["x", 1]') == ["x", "1"] and metrics.parse_references(
        "[x"
    ) == ["[x"]
