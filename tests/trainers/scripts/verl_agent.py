"""A user's tool, agent loop and reward for verl. Each injected fault is logged to `faults.log`."""

import asyncio
import itertools
from pathlib import Path

from verl.experimental.agent_loop.agent_loop import AgentLoopOutput
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.tools.function_tool import FUNCTION_TOOL_REGISTRY, function_tool

_call_numbers, _episode_numbers = itertools.count(1), itertools.count(1)


def _log_fault(kind):
    with Path(__file__).with_name("faults.log").open("a") as log:
        print(kind, file=log)


async def lookup(key: str) -> str:
    """Return the value of a key.

    Args:
        key: One letter.
    """
    number = next(_call_numbers)
    if number % 5 == 0:
        _log_fault("tool_timeout")
        await asyncio.wait_for(asyncio.sleep(60), 0.2)  # Its error has no message.
    if number % 7 == 0:
        _log_fault("tool_error")
        raise ConnectionError("the index is down")
    return f"RESULT {ord(key) - ord('a')}"


if "lookup" not in FUNCTION_TOOL_REGISTRY:  # verl loads this file once for each of its uses.
    function_tool(lookup)


class RetryLoop(SingleTurnAgentLoop):
    """Asks twice, and returns each answer as a separate output."""

    async def run(self, sampling_params, **kwargs) -> list[AgentLoopOutput]:
        if next(_episode_numbers) == 6:
            _log_fault("episode_timeout")
            raise TimeoutError
        first = await super().run(sampling_params, **kwargs)
        answer = self.tokenizer.decode(first.response_ids)
        added = [{"role": "assistant", "content": answer}, {"role": "user", "content": "AGAIN"}]
        retry = kwargs | {"raw_prompt": [*kwargs["raw_prompt"], *added]}
        return [first, await super().run(sampling_params, **retry)]


def compute_score(data_source, solution_str, ground_truth, extra_info, **_):
    assert "rollscope_trace" not in extra_info
    return float(solution_str.endswith(ground_truth))
