"""Encoding of an environment's reply as the tokens between two turns."""

import contextlib
import copy
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from rollscope import InputError
from trainer.rollouts.tool_formats import ToolFormat
from trainer.tasks.environment import Environment, EnvironmentReply

_ACTION, _OBSERVATION = "ACTION-GOES-HERE", "OBSERVATION-GOES-HERE"
_RESULT_TAGS = ("<tool_response>", "</tool_response>")


class ObservationEncoder:
    def __init__(
        self,
        environment: Environment,
        tokenizer: Any,
        chat: bool,
        tools: ToolFormat | None = None,
        stop_ids: Sequence[int] = (),
    ) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self._stop_texts = [tokenizer.decode([token]) for token in stop_ids]
        before, after = environment.observation_delimiters
        if (chat or environment.always_chat) and tokenizer.chat_template:
            before, after = _get_user_message_frame(tokenizer)
        self._frame = self._encode_markup([before, after + environment.prefill])
        self._tagged = self._encode_markup(
            [before + _RESULT_TAGS[0], "\n".join(_RESULT_TAGS[::-1]), _RESULT_TAGS[1] + after]
        )
        self._end_token_ids = {*tokenizer.all_special_ids, *stop_ids}
        # Special tokens in a passage must stay text. That option is tokenizer state, hence a copy.
        self._text_tokenizer = copy.deepcopy(tokenizer)
        self._encode_text("")
        self._result_frames = lru_cache(maxsize=256)(self._get_template_frames)
        if tools and tools.in_template:  # Fails early on a template that we cannot follow.
            self._result_frames((environment.tools[0]["function"]["name"],))

    def encode_reply(self, reply: EnvironmentReply, previous: int) -> list[int]:
        """Encode `reply`, omitting the end-of-message token if `previous` already is one."""
        texts, frames = self._split_reply(reply)
        token_ids = frames[0][previous in self._end_token_ids and frames[0][:1] == [previous] :]
        for text, frame in zip(texts, frames[1:], strict=True):
            token_ids += self._encode_text(text) + frame
        return token_ids

    def _split_reply(self, reply: EnvironmentReply) -> tuple[list[str], list[list[int]]]:
        """Return the texts of `reply`, and the markup tokens before, between and after them."""
        if not (self._tools and reply.calls):
            return [reply.observation or ""], self._frame
        results = [call.result or "" for call in reply.calls]
        if not self._tools.in_template:
            before, between, after = self._tagged
            return results, [before, *[between] * (len(results) - 1), after]
        names = tuple(call.name for call in reply.calls)
        with contextlib.suppress(InputError):  # Llama's template takes one call a turn.
            return results, self._result_frames(names)
        return [reply.observation or ""], self._result_frames(names[:1])

    def _get_template_frames(self, names: tuple[str, ...]) -> list[list[int]]:
        assert self._tools
        return self._encode_markup(self._tools.get_result_frames(names, self._stop_texts))

    def _encode_markup(self, texts: list[str]) -> list[list[int]]:
        return [self._tokenizer(text, add_special_tokens=False).input_ids for text in texts]

    def _encode_text(self, text: str) -> list[int]:
        return self._text_tokenizer(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        ).input_ids


def _get_user_message_frame(tokenizer: Any) -> tuple[str, str]:
    """Return the chat template's text before and after a user message that follows a turn."""
    roles = (("user", "?"), ("assistant", _ACTION), ("user", _OBSERVATION))
    messages = [{"role": role, "content": content} for role, content in roles]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        before, after = text.split(_ACTION)[1].split(_OBSERVATION)
    except Exception as error:  # A template is code that comes with the model.
        raise InputError(
            f"The model's chat template cannot hold several turns ({error}). Use another model, "
            "or, for the search task, set data.chat=false."
        ) from error
    return before, after
