"""Formatting of tool definitions, tool calls and tool results.

The chat template defines the format. Without tool support in it, Qwen's format is used as text.
"""

import json
from collections.abc import Sequence
from typing import Any

from rollscope import InputError
from trainer.tasks.environment import ToolRequest

_CALL_MARK, _RESULT_MARK = "CALL-GOES-HERE", "RESULT-GOES-HERE"
_QUESTION = {"role": "user", "content": "?"}


def _build_response_template(calls: dict[str, Any]) -> dict[str, Any]:
    fields = {"tool_calls": {"repeats": True} | calls, "content": {"content": "text"}}
    return {"start_anchor_pattern": r"\A", "fields": fields}


_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_JSON_IN_TAGS = _build_response_template(
    {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": {"function": "{content}"},
    }
)
_XML_IN_TAGS = _build_response_template(
    {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^\n>]+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>",
            "value_parser": {"name": "text"},
        },
        "transform": _NAMED,
    }
)
_BARE_JSON = _build_response_template(
    {
        "open_pattern": r'\{"name":\s*"(?P<name>[^"]+)",\s*"parameters":\s*',
        "close_pattern": r"\}\s*(?=<\|eo[tm]_id\|>)",
        "content": "json",
        "transform": _NAMED,
    }
)
_BUILTIN_TEMPLATES = (_JSON_IN_TAGS, _XML_IN_TAGS, _BARE_JSON)
"""Formats of Qwen2.5 and Qwen3, Qwen3.5 and Llama 3, whose tokenizers have no response template."""


class ToolFormat:
    def __init__(self, tokenizer: Any, tools: Sequence[dict[str, Any]]) -> None:
        self._tokenizer, self._tools = tokenizer, list(tools)
        self._names = [tool["function"]["name"] for tool in tools]
        self.in_template = bool(tokenizer.chat_template) and (
            self._render_messages([_QUESTION])
            != self._render_messages([_QUESTION], with_tools=False)
        )
        self._response_template = self._find_response_template()

    @property
    def instructions(self) -> str:
        """A prompt's template that lists the tools, unless the chat template does."""
        if self.in_template:
            return "{prompt}"
        tool_listing = "\n".join(json.dumps(tool["function"]) for tool in self._tools)
        example = self.format_call({"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}})
        return (
            f"You may call these functions:\n{tool_listing}\nTo call one, write {example}\n"
            "A reply without a call is your final answer.\n\n{prompt}\n"
        )

    def format_call(self, request: ToolRequest) -> str:
        """Format `request` as the model should generate it, with the end-of-message token."""
        if not self.in_template:
            return f"<tool_call>{json.dumps(request, ensure_ascii=False)}</tool_call>"
        prompt_text = self._render_messages([_QUESTION])
        full_text = self._render_messages([_QUESTION, _build_call_message([request])], prompt=False)
        prefix_length = next(
            (i for i, c in enumerate(prompt_text) if full_text[i : i + 1] != c), len(prompt_text)
        )
        return full_text[prefix_length:].rstrip()

    def parse_calls(self, turn: list[int], context: list[int]) -> list[ToolRequest] | None:
        """Return the tool calls in the tokens `turn`, or None if one is malformed."""
        return self._parse_with_template(self._response_template, turn, context)

    def get_result_frames(self, names: Sequence[str], stop_texts: Sequence[str]) -> list[str]:
        """Return the template's text before, between and after the results of the tools `names`.

        The first text begins with the model's end-of-message token.
        """
        names = [name if name in self._names else "unknown" for name in names]
        calls = _build_call_message(
            [{"name": name, "arguments": {"x": _CALL_MARK}} for name in names]
        )
        results = [
            {"role": "tool", "name": name, "tool_call_id": call["id"], "content": _RESULT_MARK}
            for name, call in zip(names, calls["tool_calls"], strict=True)
        ]
        text = self._render_messages([_QUESTION, calls, *results]).rpartition(_CALL_MARK)[2]
        first, *others = text.split(_RESULT_MARK)
        ends = [first.index(stop) for stop in stop_texts if stop in first]
        if not ends or len(others) != len(names):
            raise InputError(
                f"Cannot tell where a tool call ends in the model's chat template ({text[:200]!r})."
                " Add the token that ends it to sampling.stop_tokens."
            )
        return [first[min(ends) :], *others]

    def _find_response_template(self) -> dict[str, Any]:
        """Return the first response template that parses a call rendered by the chat template."""
        if not self.in_template:
            return _JSON_IN_TAGS
        call = {"name": self._names[0], "arguments": {"x": _CALL_MARK}}
        context, turn = (
            self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            for text in (self._render_messages([_QUESTION]), self.format_call(call))
        )
        for template in filter(
            None, (getattr(self._tokenizer, "response_template", None), *_BUILTIN_TEMPLATES)
        ):
            if self._parse_with_template(template, turn, context) == [call]:
                return template
        raise InputError(
            "Cannot parse this model's tool calls, which look like "
            f"{self.format_call(call)[:200]!r}. Save its tokenizer with a `response_template` "
            "(trl's add_response_schema sets one), and set model.tokenizer to that "
            "directory."
        )

    def _parse_with_template(
        self, template: dict[str, Any], turn: list[int], context: list[int]
    ) -> list[ToolRequest] | None:
        text, prefix = self._tokenizer.decode(turn, clean_up_tokenization_spaces=False), ""
        if template in _BUILTIN_TEMPLATES:  # Ignore calls inside a reasoning block.
            text = text.rpartition("</think>")[2].partition("<think>")[0]
        else:
            prefix = self._tokenizer.decode(context, clean_up_tokenization_spaces=False)
        try:
            message = self._tokenizer.parse_response(
                text, template, prefix=prefix, tools=self._tools
            )
            calls = [call["function"] for call in message.get("tool_calls") or ()]
            requests = [{"name": c["name"], "arguments": c.get("arguments") or {}} for c in calls]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return None
        is_valid = (
            isinstance(r["name"], str) and isinstance(r["arguments"], dict) for r in requests
        )
        return requests if all(is_valid) else None

    def _render_messages(
        self, messages: list[dict[str, Any]], prompt: bool = True, with_tools: bool = True
    ) -> str:
        tools = self._tools if with_tools else None
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # A template is code that comes with the model.
            raise InputError(
                f"The model's chat template rejects tool calls ({error}). Use another "
                "model, or set model.tokenizer to one with another template."
            ) from error


def _build_call_message(requests: list[ToolRequest]) -> dict[str, Any]:
    """Build an assistant message with `requests`. Mistral's template requires 9-character ids."""
    calls = [
        {"type": "function", "id": f"call{number:05}", "function": request}
        for number, request in enumerate(requests)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
