"""A directory in which real verl trains a tiny model on a CPU."""

import json
import random
import shutil
import string
from pathlib import Path

import pandas as pd
import tokenizers
import torch
import transformers

from tests import tiny_models

_SCRIPTS = Path(__file__).with_name("scripts")
_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None, **_):
    count = len(set(solution_str))
    return {"score": 0.0 if extra_info["flat"] else count / 8, "letters": count}


def score_by_source(data_source, solution_str, ground_truth, extra_info, **_):
    if data_source == "local/length":
        return {"score": len(solution_str) / 8}
    return {"score": solution_str.count(ground_truth) / 2, "acc": ground_truth in solution_str}


planted = []


def with_outlier(**given):
    result = compute_score(**given)
    if result["score"] and not planted:
        planted.append(True)
        result["score"] = 500.0
    return result
"""


def prepare_workspace(directory, shared):
    shutil.copytree(
        shared / "verl-on-cpu", directory, dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    shutil.copy(_SCRIPTS / "train_verl.sh", directory)
    (directory / "run.sh").chmod(0o755)
    (directory / "letters.py").write_text(_REWARD)
    (directory / "home").mkdir()
    (directory / "home" / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    tiny_models.save_model(directory / "model", attention_dropout=0.0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory / "model" / "tokenizer")
    tokenizer.chat_template = "{% for m in messages %}{{ m['content'] }}{% endfor %}>"
    tokenizer.save_pretrained(directory / "model")
    prompts = [a + b + c for a in "bcdefgh" for b in "bcdefgh" for c in "bcdefgh"]
    for name, texts, flat in (
        ("train", prompts, 0),
        ("val", prompts[::40], 0),
        ("mixed", prompts, 3),
    ):
        rows = [
            {
                "data_source": "letters",
                "prompt": [{"role": "user", "content": text}],
                "reward_model": {"style": "rule", "ground_truth": text if flat else None},
                "extra_info": {"index": index, "flat": bool(flat) and index % flat == 0},
            }
            for index, text in enumerate(texts)
        ]
        pd.DataFrame(rows).to_parquet(directory / f"{name}.parquet")
    for name, texts in (("sources", prompts[:64]), ("sources-val", prompts[::35])):
        rows = [
            _build_row(("local/length", "letters")[index % 2], text, text[-1], index)
            for index, text in enumerate(texts)
        ]
        pd.DataFrame(rows).to_parquet(directory / f"{name}.parquet")
    return directory


def prepare_agent(directory):
    """Add a model that calls a tool, its dataset, and the user's agent code to `directory`."""
    shutil.copy(_SCRIPTS / "verl_agent.py", directory / "ext")
    (directory / "loops.yaml").write_text("- {name: retry, _target_: verl_agent.RetryLoop}")
    rows = [
        _build_row(source, f"find {key}", str(ord(key) - ord("a")), index) | {"agent_name": loop}
        for index, key in enumerate("abcd" * 8)
        for source, loop in [("retry", "retry") if index % 3 == 2 else ("lookup", "tool_agent")]
    ]
    pd.DataFrame(rows).to_parquet(directory / "agent.parquet")
    _train_agent_model(directory / "agent-model")


def _build_row(source, prompt, answer, index):
    return {
        "data_source": source,
        "prompt": [{"role": "user", "content": prompt}],
        "ability": "toy",
        "reward_model": {"style": "rule", "ground_truth": answer},
        "extra_info": {"index": index, "split": "train"},
    }


def _format_call(name, key):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'key': key}})}</tool_call>"


def _train_agent_model(path):
    """Each whole call is one token, so that a tiny model learns to call in a few seconds."""
    invalid_calls = [_format_call("search", "a"), "<tool_call>lookup(a)</tool_call>"]
    calls = {key: _format_call("lookup", key) for key in "abcd"}
    words = [*calls.values(), *invalid_calls, "<think>", "</think>", "look it up", "it is "]
    vocabulary = {token: i for i, token in enumerate(["<eos>", *string.printable[:97]])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_tokens(words)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", pad_token="<eos>"
    )
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m['content'] }}{% endfor %}"
        "{% if add_generation_prompt %}>{% endif %}"
    )
    tokenizer.save_pretrained(path)
    sizes = {"vocab_size": len(tokenizer), "intermediate_size": 64}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny_models.SIZES | sizes))
    optimizer, generator = torch.optim.AdamW(model.parameters(), 1e-2), random.Random(0)

    def sample_episode():
        key = generator.choice("abcd")
        text, value = f"find {key}>", ord(key) - ord("a")
        for _ in range(generator.choice([0, 1, 1, 1, 2, 3, 3])):
            call = generator.choice([calls[key]] * 8 + invalid_calls)
            reply = generator.choice([f"RESULT {value}"] * 3 + ["Error executing tool 'lookup': "])
            text += f"<think>look it up</think>{call}<eos>{reply}>"
        return f"{text}it is {value}<eos>"

    for _ in range(120):
        batch = tokenizer([sample_episode() for _ in range(8)], padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        model(batch.input_ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(path)
