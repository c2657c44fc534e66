"""A user's TRL script with three tasks, each with its own reward: MODEL OUTPUT [key=JSON ...]."""

import json
import sys

import datasets
import transformers
import trl

TASK_LETTERS = {"write_a": "a", "write_b": "b", "be_brief": "c"}


def count_a(completions, task, **_):
    return [t.count("a") / 8 if name == "write_a" else None for t, name in zip(completions, task)]  # noqa: B905


def count_b(completions, task, **_):
    return [t.count("b") / 8 if name == "write_b" else None for t, name in zip(completions, task)]  # noqa: B905


def brevity(completions, task, **_):
    return [1 - len(t) / 8 if name == "be_brief" else None for t, name in zip(completions, task)]  # noqa: B905


def build_rows():
    """The last letter of a prompt identifies its task."""
    return [
        {"prompt": first + second + letter, "task": task, "level": f"level_{index % 2}"}
        for index, first in enumerate("abcdefgh")
        for second in "defg"
        for task, letter in TASK_LETTERS.items()
    ]


def main():
    model_path, output = sys.argv[1:3]
    settings = {key: json.loads(text) for key, text in (a.split("=", 1) for a in sys.argv[3:])}
    defaults = {
        "per_device_train_batch_size": 24,
        "per_device_eval_batch_size": 24,
        "num_generations": 4,
        "max_completion_length": 8,
        "learning_rate": 0.003,
        "lr_scheduler_type": "constant",
        "max_steps": 4,
        "logging_steps": 1,
        "save_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "log_completions": True,
        "num_completions_to_print": 1,
        "bf16": False,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "report_to": "none",
    }
    rows = datasets.Dataset.from_list(build_rows())
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(f"{model_path}/tokenizer")
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(model_path, attention_dropout=0.0),
        [count_a, count_b, brevity],
        trl.GRPOConfig(output_dir=output, **defaults | settings),
        rows,
        rows.select(range(12)),
        tokenizer,
    ).train()


if __name__ == "__main__":
    main()
