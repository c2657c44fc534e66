"""Two tasks that need a tool, and a tiny model that often calls it correctly: OUTPUT_DIRECTORY."""

import asyncio
import itertools
import json
import random
import sys
from pathlib import Path

CALL_LOG = Path("calls.jsonl")
"""The tools' own record of their calls, in the working directory."""
_call_numbers = itertools.count(1)


def _inject_fault(name):
    number = next(_call_numbers)
    fault = "timeout" if number % 7 == 0 else "tool_error" if number % 13 == 0 else None
    with CALL_LOG.open("a") as file:
        file.write(json.dumps({"name": name, "fault": fault}) + "\n")
    if fault == "tool_error":
        raise ConnectionError("the calculator is down")
    return fault


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: A number.
        b: A number.
    """
    if _inject_fault("add"):
        raise TimeoutError  # Its message is empty, as is that of `asyncio.wait_for`.
    return a + b


async def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: A number.
        b: A number.
    """
    if _inject_fault("multiply"):
        await asyncio.wait_for(asyncio.sleep(60), timeout=0.02)
    return a * b


class Calculator:
    """The same tools, as an environment."""

    def reset(self, **_):
        return None

    def add(self, a: int, b: int) -> int:
        return add(a, b)

    async def multiply(self, a: int, b: int) -> int:
        return await multiply(a, b)

    add.__doc__, multiply.__doc__ = globals()["add"].__doc__, globals()["multiply"].__doc__


def accuracy(completions, answer, **_):
    answers = (f"The answer is {expected}." for expected in answer)
    return [float(c[-1]["content"] == a) for c, a in zip(completions, answers, strict=True)]


def build_rows():
    return [
        {
            "prompt": [{"role": "user", "content": f"What is {a} {symbol} {b}?"}],
            "task": task,
            "answer": str(result),
        }
        for a, b in itertools.product(range(1, 4), repeat=2)
        for task, symbol, result in (("addition", "+", a + b), ("product", "*", a * b))
    ]


def _write_demonstration(row, prompt):
    """Return a transcript that may have a policy's typical mistakes."""
    _, _, a, symbol, b = row["prompt"][0]["content"].rstrip("?").split()
    name, text = "add" if symbol == "+" else "multiply", prompt
    for _ in range(4):
        kind = random.choices(["valid", "name", "argument", "syntax"], [80, 7, 7, 6])[0]
        call = {"name": "divide" if kind == "name" else name, "arguments": {"a": int(a)}}
        call["arguments"]["c" if kind == "argument" else "b"] = int(b)
        call_text = json.dumps(call).removesuffix("}}" if kind == "syntax" else "")
        text += f"<think>\nI need the tool.\n</think>\n\n<tool_call>\n{call_text}\n</tool_call>"
        text += "<|im_end|>\n"
        if kind == "syntax":
            return text
        errors = {
            "name": "Tool divide not found.",
            "argument": f"{name}() got an unexpected keyword argument 'c'",
            "valid": random.choices([None, "", "the calculator is down"], [7, 2, 1])[0],
        }
        result = row["answer"] if errors[kind] is None else {"error": errors[kind]}
        text += f"<|im_start|>user\n<tool_response>\n{result}\n</tool_response><|im_end|>\n"
        text += "<|im_start|>assistant\n"
        if random.random() < (0.85 if errors[kind] is None else 0.4):
            break
    answer = row["answer"] if errors[kind] is None else "unknown"
    return text + f"<think>\nDone.\n</think>\n\nThe answer is {answer}.<|im_end|>"


def save_model(path):
    import tokenizers
    import torch
    import transformers
    from tokenizers import pre_tokenizers
    from trl.chat_template_utils import qwen3_chat_template

    transformers.set_seed(0)
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(r"\d|\n"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = tokenizers.decoders.ByteLevel()

    def create_tokenizer():
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=core,
            eos_token="<|im_end|>",
            pad_token="<|endoftext|>",
            chat_template=qwen3_chat_template,
            model_input_names=["input_ids", "attention_mask"],
        )

    rows, renderer = build_rows(), create_tokenizer()
    options = {"tools": [add, multiply], "add_generation_prompt": True, "tokenize": False}
    prompts = [renderer.apply_chat_template(row["prompt"], **options) for row in rows]
    texts = [
        _write_demonstration(*pair) for pair in zip(rows, prompts, strict=True) for _ in range(99)
    ]
    special_tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    core.add_special_tokens(special_tokens)
    bpe_trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts[::9], bpe_trainer)
    tokenizer = create_tokenizer()
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=512,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model, step_count = transformers.Qwen3ForCausalLM(config), 500
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 20, step_count)
    for _ in range(step_count):
        batch = tokenizer(random.sample(texts, 6), padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        model(batch["input_ids"], labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)


if __name__ == "__main__":
    save_model(sys.argv[1])
