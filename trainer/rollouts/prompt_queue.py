"""The queue of upcoming prompts, which skips solved ones."""

from collections import deque

from rollscope.records import Group
from trainer.config import RunConfig
from trainer.rollouts.generation import GroupRequest
from trainer.rollouts.mixture import PromptOrder
from trainer.rollouts.prompts import compute_prompt_id
from trainer.runtime.state import TrainerState


class PromptQueue:
    """Prefetched batches do not change when one of their prompts is retired."""

    def __init__(self, config: RunConfig, order: PromptOrder) -> None:
        self._batch, self._order = config.batch, order
        self._retire_after = config.filter.retire_after
        self._upcoming: deque[list[GroupRequest]] = deque()
        self._last: GroupRequest | None = None

    def pop_batches(self, state: TrainerState, prefetch_count: int) -> list[list[GroupRequest]]:
        """Pop the next batch, and return it followed by at least `prefetch_count` later ones."""
        while len(self._upcoming) <= prefetch_count:
            self._upcoming.append([self._draw_request(state) for _ in range(self._batch.groups)])
        return [self._upcoming.popleft(), *self._upcoming]

    def _draw_request(self, state: TrainerState) -> GroupRequest:
        position, first = state.groups_drawn, state.rollouts_drawn
        if self._last:
            position, first = self._last.group_id + 1, self._last.rollout_ids.stop
        if self._retire_after:
            # With nothing else left in two epochs, retired prompts come back.
            search_range = range(position, position + 2 * self._order.epoch_size)
            position = next((p for p in search_range if not self._is_retired(p, state)), position)
        ids = range(first, first + self._batch.group_size)
        self._last = GroupRequest(self._order[position], position, ids, key=position)
        return self._last

    def _is_retired(self, position: int, state: TrainerState) -> bool:
        streak = state.solved_streaks.get(compute_prompt_id(self._order[position]), 0)
        return streak >= (self._retire_after or float("inf"))


def advance_data_state(state: TrainerState, groups: list[Group]) -> None:
    """Advance `state` past `groups`, and update the streaks of prompts at the maximum reward."""
    state.groups_drawn = groups[-1].group_id + 1
    state.rollouts_drawn = groups[-1].rollouts[-1].rollout_id + 1
    if not (rewards := [*state.reward_range, *(r for group in groups for r in group.rewards)]):
        return
    min_reward, max_reward = state.reward_range = [min(rewards), max(rewards)]
    for group in (group for group in groups if group.reward_std is not None):
        if min_reward < max_reward == min(group.rewards):
            state.solved_streaks[group.prompt_id] = state.solved_streaks.get(group.prompt_id, 0) + 1
        else:
            state.solved_streaks.pop(group.prompt_id, None)
