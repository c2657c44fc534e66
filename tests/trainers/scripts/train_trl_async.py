"""A user's `AsyncGRPOTrainer` script with tools: MODEL OUTPUT SERVER_URL [key=JSON ...]."""

import itertools
import json
import sys
from types import SimpleNamespace

import arithmetic_agent as agent
import datasets
import peft
import torch
import trl
from torch.nn.attention.bias import causal_lower_right
from trl.trainer import async_grpo_trainer


def compute_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """Replaces FlashAttention's `flash_attn_varlen_func`, which needs a GPU."""
    outputs = []
    bounds = (itertools.pairwise(lengths.tolist()) for lengths in (cu_seqlens_q, cu_seqlens_k))
    for query_range, key_range in zip(*bounds, strict=True):
        parts = (query[slice(*query_range)], key[slice(*key_range)], value[slice(*key_range)])
        output = torch.nn.functional.scaled_dot_product_attention(
            *(part.transpose(0, 1)[None] for part in parts),
            attn_mask=causal_lower_right(len(parts[0]), len(parts[1])),
            scale=softmax_scale,
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def main():
    model_path, output, server_url = sys.argv[1:4]
    settings = {key: json.loads(text) for key, text in (a.split("=", 1) for a in sys.argv[4:])}
    kernel = SimpleNamespace(flash_attn_varlen_func=compute_attention)
    async_grpo_trainer._flash_attn = lambda _: kernel
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None  # It also needs a GPU.
    defaults = {
        "vllm_server_base_url": server_url,
        "num_generations": 4,
        "max_completion_length": 32,
        "max_tool_calling_iterations": 2,
        "max_concurrent_rollouts": 16,
        "max_staleness": 1,
        "token_budget": 200,
        "gradient_accumulation_steps": 2,
        "score_centering": False,
        "learning_rate": 1e-3,
        "max_steps": 8,
        "save_steps": 4,
        "bf16": False,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "report_to": "none",
    }
    trl.AsyncGRPOTrainer(
        model_path,
        agent.accuracy,
        trl.AsyncGRPOConfig(output_dir=output, **defaults | settings),
        datasets.Dataset.from_list(agent.build_rows()),
        peft_config=peft.LoraConfig(
            r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
        ),
        tools=[agent.add, agent.multiply],
    ).train()


if __name__ == "__main__":
    main()
