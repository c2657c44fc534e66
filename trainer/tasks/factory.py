"""Construction of a built-in or custom task from a config."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from rollscope import InputError
from rollscope.records import Turn
from trainer.config import RunConfig
from trainer.retrieval import open_retriever
from trainer.tasks import arithmetic, sentiment, tiny_tasks
from trainer.tasks.environment import Environment
from trainer.tasks.rewards import RewardFunction
from trainer.tasks.search.environment import SearchEnvironment
from trainer.tasks.search.synthetic_corpus import SyntheticCorpus
from trainer.tasks.user_environment import UserEnvironment, is_environment


@dataclass(frozen=True)
class Task:
    reward: RewardFunction
    prompts: Callable[[], Iterable[Any]] | None
    """Texts, or rows as in a JSONL file."""
    needs_answers: bool = False
    environment: Environment | None = None
    """Answers the model's turns. Without one, a rollout is a single response."""
    eval_reward: RewardFunction | None = None
    """Scores validation rollouts instead of `reward`."""


def build_task(
    config: RunConfig, device: torch.device, load_object: Callable[[str, str], Any]
) -> Task:
    """Build the task of `config`. `load_object` imports a setting's value, given it and its key."""

    def load_reward(spec: str | None, key: str) -> RewardFunction | None:
        if not spec:
            return None
        return RewardFunction(load_object(spec, key), spec, config.reward)

    tools = [load_object(spec, "task.tools") for spec in config.task.tools]
    custom_reward = load_reward(config.reward.function, "reward.function")
    task = _build_base_task(config, device, load_object, custom_reward, tools)
    if tools and not task.environment:
        task = replace(task, environment=UserEnvironment(config, tools))
    return replace(task, eval_reward=load_reward(config.eval.reward, "eval.reward"))


def _build_base_task(
    config: RunConfig,
    device: torch.device,
    load_object: Callable[[str, str], Any],
    custom_reward: RewardFunction | None,
    tools: list[Any],
) -> Task:
    name, options = config.task.name, config.task.options
    as_reward = partial(RewardFunction, settings=config.reward)
    if name == "sentiment":
        prompts = _instantiate_task(
            lambda: sentiment.build_prompts, options, name
        )  # It takes no options.
        return Task(
            custom_reward or as_reward(sentiment.SentimentClassifier(config.reward, device), name),
            prompts,
        )
    if name == "math":
        prompts = _instantiate_task(arithmetic.ArithmeticProblems, options, name)
        verifier = as_reward(_verify_last_turn if tools else arithmetic.reward, name)
        return Task(custom_reward or verifier, prompts, needs_answers=custom_reward is None)
    if name in ("search", tiny_tasks.SEARCH_TASK):
        if tools:
            raise InputError("The search task has its own actions. Set task.tools=[].")
        source = _instantiate_task(
            SyntheticCorpus if name == "search" else tiny_tasks.KeyLookupTask, options, name
        )
        retriever = source
        if name == "search":
            retriever = open_retriever(
                config.retrieval, None if config.data.path else source.get_passages
            )
        environment = SearchEnvironment(config, retriever)
        reward = custom_reward or as_reward(environment.compute_reward, name)
        return Task(reward, source.get_questions, custom_reward is None, environment)
    if name is None:
        if custom_reward is None:
            raise InputError("The config has no reward. Set task.name or reward.function.")
        return Task(custom_reward, None)
    if ":" not in name and name not in tiny_tasks.TASKS:
        raise InputError(
            f"Unknown task '{name}'. Use sentiment, math, search, or your own as module:name."
        )
    factory = tiny_tasks.TASKS.get(name) or load_object(name, "task.name")
    task = _instantiate_task(factory, options, name)
    if is_environment(task):
        environment = UserEnvironment(config, tools, partial(factory, **options), task)
        reward = custom_reward or environment.build_reward_function(config)
        return Task(reward, environment.get_prompts, environment=environment)
    reward = custom_reward or as_reward(getattr(task, "reward", None), f"{name}.reward")
    return Task(reward, getattr(task, "prompts", None))


def _verify_last_turn(episode: list[Turn], answer: str | None) -> Any:
    """Grade only the last turn, so that tool output does not count as the answer."""
    return arithmetic.reward(episode[-1].action, answer)


def _instantiate_task(factory: Any, options: dict[str, Any], name: str) -> Any:
    try:
        return factory(**options)
    except Exception as error:
        raise InputError(
            f"Cannot create the task {name} with task.options={options}: "
            f"{type(error).__name__}: {error}. Check task.options."
        ) from error
