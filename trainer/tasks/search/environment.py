"""The search environment: retrieval, format errors and the final reward."""

import html
import json
import zlib
from collections.abc import Sequence

from rollscope.records import RetrievedPassage, ToolCall, Turn
from trainer.config import RunConfig
from trainer.datafiles import DatasetRow
from trainer.retrieval import Retriever, SearchHits
from trainer.runtime.state import RandomStream, create_rng
from trainer.tasks.environment import Environment, EnvironmentReply, EnvironmentSession
from trainer.tasks.search import actions, metrics
from trainer.tasks.search.actions import SearchAction
from trainer.tasks.search.metrics import get_gold_titles, is_gold

_FORMAT_ERROR = "No action was found. Write search[query] or finish[answer] in <answer> tags."
_NO_RESULTS_MESSAGE = "No passages were found."


class SearchEnvironment(Environment):
    stop_text = actions.ANSWER_END_TAG
    observation_delimiters = ("\n<information>", "</information>\n")

    def __init__(self, config: RunConfig, retriever: Retriever) -> None:
        self._settings, self._top_k = config.search, config.retrieval.top_k
        self._seed = config.seed
        self._penalty = 0.0 if config.reward.function else config.search.format_penalty
        self._control_rows: Sequence[DatasetRow] = ()
        self.retriever = self._retriever = retriever
        self.prefill = actions.get_prefill(config.search)
        self.instructions = actions.build_instructions(config.search)

    def prepare_rows(self, rows: Sequence[DatasetRow]) -> None:
        """Keep `rows` as the source of queries for the `shuffled` control."""
        if self._settings.passages == "shuffled":
            self._control_rows = rows

    def step(self, sessions: list[EnvironmentSession]) -> list[EnvironmentReply]:
        """Reply to each episode's last turn, with all their queries in one search."""
        parsed_turns = [actions.parse_actions(s.turns[-1].action, self._settings) for s in sessions]
        is_last_turn = [len(s.turns) >= self._settings.max_turns for s in sessions]
        # Passages that the model would never read are not fetched, and do not count toward recall.
        queries = [
            []
            if is_last or _get_final_answer(turn_actions) is not None
            else [action.text for action in turn_actions]
            for turn_actions, is_last in zip(parsed_turns, is_last_turn, strict=True)
        ]
        flat_queries = [
            self._substitute_query(query)
            for session_queries in queries
            for query in session_queries
        ]
        hits = iter(
            self._retriever.search_passages(flat_queries, self._top_k) if flat_queries else []
        )
        replies = []
        for session, turn_actions, is_last, session_queries in zip(
            sessions, parsed_turns, is_last_turn, queries, strict=True
        ):
            if session_queries:
                replies.append(
                    self._build_search_reply(
                        session.row, [(query, next(hits)) for query in session_queries]
                    )
                )
            elif _get_final_answer(turn_actions) is not None:
                replies.append(EnvironmentReply("answer", finish_reason="stop"))
            elif turn_actions:
                replies.append(EnvironmentReply("max_turns", finish_reason="max_turns"))
            else:
                observation, finish_reason = (
                    (None, "max_turns") if is_last else (_FORMAT_ERROR, None)
                )
                replies.append(
                    EnvironmentReply("malformed", observation, finish_reason, -self._penalty)
                )
        return replies

    def compute_reward(self, episode: list[Turn], answer: str | None) -> dict[str, float]:
        if answer is None:
            raise ValueError("the question has no reference answer")
        parsed_turns = [actions.parse_actions(turn.action, self._settings) for turn in episode]
        answer_reward, exact, f1 = 0.0, False, 0.0
        if (prediction := _get_final_answer(parsed_turns[-1])) is not None:
            expected = metrics.parse_references(answer)
            answer_reward, exact, f1 = metrics.score_answer(
                prediction, expected, self._settings.f1_threshold
            )
        penalty = 0.0 - self._settings.format_penalty * parsed_turns.count([])
        return {
            "reward": answer_reward + penalty,
            "exact_match": exact,
            "f1": f1,
            "format": penalty,
        }

    def compute_metrics(self, session: EnvironmentSession) -> dict[str, float]:
        """Return the recall of the gold passages, if the row lists any."""
        search_turns = (turn for turn in session.turns if turn.outcome == "search")
        retrieved_titles = {
            html.unescape(r.title) for turn in search_turns for r in turn.retrievals if r.gold
        }
        titles = get_gold_titles(session.row)
        return {"passage_recall": len(retrieved_titles) / len(titles)} if titles else {}

    def get_demonstration(self, row: DatasetRow) -> list[str]:
        """Return turns that search for each gold title, or else the question, and then answer."""
        queries = (get_gold_titles(row) or [row.text])[: self._settings.max_turns - 1]
        if zlib.crc32(row.text.encode()) / 2**32 < self._settings.hasty_demonstrations:
            queries = queries[:-1]
        answer = metrics.parse_references(row.answer or "")[0]
        script = [
            *(SearchAction("search", query) for query in queries),
            SearchAction("finish", answer),
        ]
        return [actions.format_action(action, self._settings) for action in script]

    def close(self) -> None:
        self._retriever.close()

    def _substitute_query(self, query: str) -> str:
        if not self._control_rows:
            return query
        rng = create_rng(self._seed, RandomStream.SHUFFLED_PASSAGES, zlib.crc32(query.encode()))
        return self._control_rows[int(rng.integers(len(self._control_rows)))].text

    def _build_search_reply(
        self, row: DatasetRow, results: list[tuple[str, SearchHits]]
    ) -> EnvironmentReply:
        titles = get_gold_titles(row)
        reply = EnvironmentReply("search", seconds=max(hits.seconds for _, hits in results))
        reply.retrievals = [
            RetrievedPassage(
                query, rank, p.id, p.score, hits.seconds, p.title, p.text, is_gold(p, titles)
            )
            for query, hits in results
            for rank, p in enumerate(hits.passages, 1)
        ]
        reply.calls = [
            ToolCall(
                "search", _format_arguments(query), None, _get_error_message(hits), hits.seconds
            )
            for query, hits in results
        ]
        if error := next((hits.error for _, hits in results if hits.error), None):
            reply.outcome = "timeout" if error.kind == "timeout" else "server_error"
            reply.finish_reason, reply.error, reply.reward = reply.outcome, str(error), None
        else:
            reply.observation = "\n".join(self._format_hits(hits) for _, hits in results)
        return reply

    def _format_hits(self, hits: SearchHits) -> str:
        texts = (p.text[: self._settings.max_passage_chars] for p in hits.passages)
        lines = [
            f"{passage.title}: {text}" if passage.title and passage.title not in text else text
            for passage, text in zip(hits.passages, texts, strict=True)
        ]
        return "\n".join(lines)[: self._settings.max_observation_chars] or _NO_RESULTS_MESSAGE


def _format_arguments(query: str) -> str:
    return json.dumps({"query": query}, ensure_ascii=False)


def _get_error_message(hits: SearchHits) -> str | None:
    return str(hits.error) if hits.error else None


def _get_final_answer(turn_actions: list[SearchAction]) -> str | None:
    return turn_actions[-1].text if turn_actions and turn_actions[-1].kind == "finish" else None
