"""slime's real rollouts and logging, with no Ray, sampler or Megatron: TOKENIZER [key=JSON ...].

It calls them as slime's RolloutManager does, and logs each update from another process.
"""

import argparse
import copy
import importlib
import itertools
import json
import logging
import os
import sys
from pathlib import Path
from unittest.mock import AsyncMock, MagicMock

sys.path.insert(0, os.environ["SLIME_SOURCE"])
for name in ("ray", "wandb", "sglang_router", "pylatexenc", "pylatexenc.latex2text", "aiohttp"):
    sys.modules[name] = MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))

if Path(sys.path[0], "slime/observability").is_dir():
    logging_utils = importlib.import_module("slime.observability.logging_utils")
    metrics = importlib.import_module("slime.observability.rollout_metrics")
else:  # Up to v0.3.1.
    for name in (
        *("ray.util", "ray.util.scheduling_strategies", "sglang.srt.constants"),
        *(f"slime.backends.sglang_utils.{part}" for part in ("external", "sglang_engine")),
    ):
        sys.modules[name] = MagicMock()
    logging_utils = importlib.import_module("slime.utils.logging_utils")
    metrics = importlib.import_module("slime.ray.rollout")
    metrics.log_rollout_data = metrics._log_rollout_data
    metrics.log_eval_rollout_data = metrics._log_eval_rollout_data
rollout = importlib.import_module("slime.rollout.sglang_rollout")
Sample = importlib.import_module("slime.utils.types").Sample
rollout.abort, rollout.get_rollout_num_engines = AsyncMock(return_value=[]), lambda _: 1
rollout.load_processor = lambda *_, **__: None


class Arguments(argparse.Namespace):
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)


defaults = {
    "hf_checkpoint": sys.argv[1],
    "start_rollout_id": 0,
    "num_rollout": 3,
    "rollout_global_dataset": True,
    "rollout_batch_size": 2,
    "over_sampling_batch_size": 4,
    "n_samples_per_prompt": 2,
    "global_batch_size": 2,
    "rollout_top_p": 1.0,
    "sglang_server_concurrency": 64,
    "reward_key": "score",
    "wandb_key": "0123456789abcdef0123456789abcdef01234567",
    "custom_generate_function_path": "__main__.generate",
    "dynamic_sampling_filter_path": (
        "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
    ),
}
given = {key: json.loads(text) for key, text in (word.split("=", 1) for word in sys.argv[2:])}
args, groups, calls, trained = Arguments(**defaults | given), itertools.count(), [], []


async def generate(args, sample, _):
    """Generate `ab`, read a tool's `c` and stop. Every fourth group has equal rewards."""
    sample.tokens = [4, 5]
    sample.append_response_tokens(tokens=[1, 2], log_probs=[-0.5, -sample.index], text="ab")
    sample.append_response_tokens(tokens=[3], trainable=False, text="c")
    sample.append_response_tokens(tokens=[0], log_probs=[-0.25])
    sample.metadata["session"] = sample.index
    if args.no_logps:
        sample.rollout_log_probs = None
    if args.short_logps:
        sample.rollout_log_probs.pop(0)
    score = float(sample.index % 2 or sample.group_index % 4 == 0)
    sample.status, sample.reward = Sample.Status.COMPLETED, {"score": score, "format": 0.5}
    if args.silent_failure and sample.group_index % 4 == 0:
        sample.tokens = None
    return sample


def load_dataset():
    """Every prompt is templated, and the first is too long."""
    rows = [
        {"input": text, "label": "ab", "level": index, "metadata": {"task": f"task_{index % 2}"}}
        for index, text in enumerate(["d" * 20, *"defgh"])
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer = rollout.load_tokenizer(args.hf_checkpoint)
    tokenizer.chat_template = "<{{ messages[0].content }}>"
    options = {"prompt_key": "input", "label_key": "label", "apply_chat_template": True}
    return rollout.Dataset("rows.jsonl", tokenizer, None, 10, **options)


def create_sample(group_index, index):
    sample = Sample(prompt=f"de{group_index}", label="ab", metadata={"source_name": "letters"})
    if dataset:
        sample = copy.deepcopy(dataset[group_index % len(dataset)])
    sample.group_index, sample.index = group_index, index
    return sample


def get_samples(count):
    return [
        [create_sample(g, 2 * g + i) for i in range(2)] for g in itertools.islice(groups, count)
    ]


def own_hook(*words):
    calls.append(len(words))
    return args.own_hook_returns


def log(kind, number, values, step_key, step):
    logging.getLogger("slime").info(f"{kind} {number}: {values}")
    logging_utils.log(args, values | {step_key: step}, step_key=step_key)


def train(rollout_id, samples):
    reward = sum(sample.reward["score"] for sample in samples) / len(samples)
    step = metrics.compute_rollout_step(args, rollout_id)
    values = {"rollout/raw_reward": reward, "rollout/kl": 0.0, "rollout/log_probs": -rollout_id}
    log("rollout", rollout_id, values, "rollout/step", step)
    for update in (2 * rollout_id, 2 * rollout_id + 1):
        values = {"train/grad_norm": update + 0.5, "train/kl_loss": 0.125, "train/step": update}
        log("step", update, values, "train/step", update)


logging_utils.configure_logger()
dataset = load_dataset() if args.use_dataset else None
for rollout_id in range(args.start_rollout_id, args.num_rollout):
    output = rollout.generate_rollout(args, rollout_id, sys.modules[__name__])
    samples = list(itertools.chain.from_iterable(output.samples))
    if args.split_episodes:  # As slime's agent adapter does after the context is compacted.
        for sample in samples:
            sample.rollout_id = sample.index
        samples = [copy.deepcopy(sample) for sample in samples for _ in range(2)]
    metrics.log_rollout_data(rollout_id, args, samples, output.metrics, 1.5)
    trained.append([sample.to_dict() | {"trace": 0, "session_id": 0} for sample in samples])
    if rollout_id == args.crash_at:
        raise RuntimeError("the actor died")
    if not os.fork():
        train(rollout_id, samples)
        os._exit(0)
    os.wait()
    if rollout_id == 1:
        data = {"sums": {"rewards": [1.0, 0.0, 0.0, 0.0], "samples": samples[:4]}}
        if dataset:
            data["products"] = {"rewards": [1.0] * 4, "samples": samples[:4]}
        metrics.log_eval_rollout_data(rollout_id, args, data)
logging_utils.finish_tracking(args)
paths = {key: value for key, value in vars(args).items() if key.endswith("_path") and value}
Path("seen.json").write_text(json.dumps({"calls": calls, "paths": paths, "trained": trained}))
