"""Small logs in each trainer's layout, with numbers that a test can compute."""

import json
import struct
import zlib

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from wandb.proto.wandb_internal_pb2 import Record


def verl_line(step, prefix="\x1b[36m(TaskRunner pid=7)\x1b[0m ", **changes):
    values = {
        "actor/entropy": 0.5,
        "actor/ppo_kl": -0.0001,
        "actor/grad_norm": 1 + step / 100,
        "critic/score/mean": step / 100,
        "response_length/mean": 200.0,
        "timing_s/step": 30.0,
    } | {name.replace("__", "/"): value for name, value in changes.items()}
    pairs = (f"{n}:{v}" if isinstance(v, str) else f"{n}:{v:.4f}" for n, v in values.items())
    return f"{prefix}step:{step} - {' - '.join(pairs)}\n"


def make_verl_log(steps, **changes):
    return "".join(verl_line(step, **changes) for step in steps)


VERL_CONFIG = """\
(TaskRunner pid=7) {'actor_rollout_ref': {'actor': {'kl_loss_type': 'kl',
(WorkerDict pid=8) Loading {a
(TaskRunner pid=7)                                  'optim': {'lr': '${lr}'}},
(TaskRunner pid=7)                        'rollout': {'n': 4, 'top_k': 50}},
(TaskRunner pid=7)  'lr': 3e-06, 'clip': inf,
(TaskRunner pid=7)  'trainer': {'wandb_api_key': 'hunter2hunter2'}}
"""


def trl_record(step, **changes):
    return {
        "loss": 0.001,
        "grad_norm": 0.5,
        "learning_rate": 1e-6,
        "completions/mean_length": 100.0 + step,
        "rewards/accuracy/mean": step / 100,
        "rewards/accuracy/std": 0.4,
        "reward": step / 100,
        "reward_std": 0.3,
        "kl": 0.01,
        "epoch": step / 1000,
    } | changes


def make_trl_log(steps, **changes):
    bar = "\r 10%|█ | {}/900 [03:30<5:11:30, 20.72s/it]\r   \r"
    return "".join(f"{bar.format(step)}{trl_record(step, **changes)}\n" for step in steps)


def make_areal_log(steps):
    return "".join(
        f"20260101-10:00:00.000 StatsLogger INFO: Epoch 1/2 Step {step}/9 Train step {step}/18 "
        "done.\n20260101-10:00:00.001 StatsLogger INFO: Stats (1/1):\n╒═══╤═══╤═══╤═══╕\n"
        f"│ ppo_actor/task_reward/avg │  {step / 100:.4e} │ ppo_actor/seq_len/avg │ 3.0e+02 │\n"
        "├───┼───┼───┼───┤\n"
        "│ ppo_actor/prompt_len/avg  │  1.0000e+02 │                       │         │\n"
        "╘═══╧═══╧═══╧═══╛\n"
        for step in steps
    )


def make_openrlhf_log(steps):
    return "".join(
        "(Actor pid=3) Train epoch [1/1]: 100%|██| 8/8 [00:10<00:00,  1.20s/it, act_loss=9, "
        "reward=9, act_lr=5e-7]\n(PPOTrainer pid=4) INFO ppo_trainer.py:512] ✨ Global step "
        f"{step}: {{'policy_loss': 0.1, 'actor_lr': 5e-7, 'reward': {step / 100}, 'return': 0}}\n"
        for step in steps
    )


def openrlhf_bars(steps):
    bar = "Train epoch [1/1]: {}%|██| 8/8 [00:10<00:00, 1.2s/it, rm={}, glen=50, act_lr=5e-7]"
    return "".join(
        f"{bar.format(50, 9)}\r{bar.format(100, step / 100)}\r{bar.format(100, step / 100)}\n"
        for step in steps
    )


def make_slime_log(steps):
    lines = []
    for step in steps:
        lines.append(f"data.py:1 - rollout {step}: {{'rollout/raw_reward': {step / 100}}}")
        for update in (2 * step, 2 * step + 1):
            metrics = {"train/pg_loss": 0.1, "train/grad_norm": 1.0, "train/step": update}
            lines.append(f"model.py:2 - step {update}: {metrics}")
    return "".join(f"(MegatronTrainRayActor pid=5) [2026-01-01] {line}\n" for line in lines)


def make_trlx_log(steps):
    bar = "\r[losses/total_loss: {:.2f} | losses/value_loss: 0.5]: 1%| | {}/99 [00:01<01:00, 1s/it]"
    return "".join(bar.format(s / 100, s - 1) + bar.format(s / 100, s) for s in steps) + "\n"


def make_swift_log(steps):
    extra = {"memory(GiB)": 5.0, "train_speed(iter/s)": 0.1, "elapsed_time": "1m 3s"}
    return "".join(
        f"{trl_record(step) | extra | {'global_step/max_steps': f'{step}/99'}}\n" for step in steps
    )


def make_custom_log(steps):
    return "".join(f"[10:00] step {s}/50 | reward={s / 100} | grad_norm=1.5\n" for s in steps)


def make_table(steps, delimiter=","):
    rows = [("step", "reward", "response_length")]
    rows += [(str(step), f"{step / 100}", f"{1000.5 + step}") for step in steps]
    return "".join(delimiter.join(row) + "\n" for row in rows)


def format_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def verl_dump(step, scores):
    """Two prompts, interleaved as verl's balancing leaves them."""
    return format_jsonl(
        {"input": f"q{i % 2}", "output": f"r{i}", "gts": "7", "score": s, "step": step, "acc": s}
        for i, s in enumerate(scores)
    )


def event_file(steps):
    framed_bytes = b""
    for step in steps:
        event = Event(step=step, summary={"value": [{"tag": "reward", "simple_value": step}]})
        size = struct.pack("<Q", event.ByteSize())
        framed_bytes += (
            size + struct.pack("<I", masked_crc32c(size)) + event.SerializeToString() + bytes(4)
        )
    return framed_bytes


def wandb_file(steps):
    framed_bytes = b":W&B\xe1\xbe\0"
    for step in steps:
        history = {"step": {"num": step}, "item": [{"key": "reward", "value_json": "1"}]}
        data = Record(history=history).SerializeToString()
        framed_bytes += struct.pack("<IHB", zlib.crc32(b"\1" + data), len(data), 1) + data
    return framed_bytes
