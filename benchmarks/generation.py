"""Generation throughput of transformers and vLLM, interleaved on the same requests.

Run it where vLLM is installed. Each engine is built and called as the trainer does.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.tables import print_header, print_row
from trainer.launch_spec import build_new_run_spec
from trainer.optimization.forward_backward import POLICY_FIELDS, assign_network_outputs
from trainer.rollouts.generation import GroupRequest
from trainer.runtime.components import TrainerComponents
from trainer.runtime.processes import DistributedContext
from trainer.runtime.timers import StepTimer

ENGINES = {
    "transformers": [],
    "vLLM, in the process": ["sampling.backend=vllm"],
    "vLLM, as a server": ["sampling.backend=vllm", "vllm.servers=1"],
}
WORKLOAD = (
    *("data.response_prefix=", "data.system_prompt=null", "kl.coef=0", "kl.reference=false"),
    *("batch.groups=8", "batch.group_size=4", "sampling.max_new_tokens=64"),
    "sampling.max_total_tokens=512",
)


def measure_round(
    components: TrainerComponents, processes: DistributedContext, number: int
) -> tuple[float, float, float]:
    """Return tokens per second, weight sync seconds, and the mismatch per token."""
    batch = components.config.batch
    positions = range(number * batch.groups, (number + 1) * batch.groups)
    requests = [
        GroupRequest(
            components.collector.order[p],
            p,
            range(p * batch.group_size, (p + 1) * batch.group_size),
            p,
        )
        for p in positions
    ]
    started = time.perf_counter()
    components.generator.engine.sync_weights(number)
    sync_end_time = time.perf_counter()
    groups = components.generator.generate_groups(requests, StepTimer())
    seconds = time.perf_counter() - sync_end_time
    tokens = sum(len(rollout.token_ids) for group in groups for rollout in group.rollouts)
    items = [(groups[0].prompt_token_ids, rollout) for rollout in groups[0].rollouts]
    assign_network_outputs(
        components.algorithm.policy.network, POLICY_FIELDS, items, batch.micro_tokens, processes
    )
    mismatches = [np.asarray(r.logp_sampler) - np.asarray(r.logp_old) for _, r in items]
    return (
        tokens / seconds,
        sync_end_time - started,
        float(np.abs(np.concatenate(mismatches)).mean()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="math-grpo")
    parser.add_argument(
        "--rounds", type=int, default=3, help="timed rounds, after one warm-up round"
    )
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    plans = {
        name: build_new_run_spec(
            options.recipe, [*WORKLOAD, *options.set, *settings], Path("unused")
        )
        for name, settings in ENGINES.items()
    }
    processes = DistributedContext(plans["transformers"].config)
    with ExitStack() as stack:
        engines = {
            name: TrainerComponents(plan, plan.out, processes, stack)
            for name, plan in plans.items()
        }
        rounds = [
            {
                name: measure_round(components, processes, number)
                for name, components in engines.items()
            }
            for number in range(options.rounds + 1)
        ][1:]
    print_header("Engine", "Tokens/s", "Range", "Ratio", "Sync, s", "Gap per token")
    for name in ENGINES:
        rates, syncs, mismatches = zip(*(results[name] for results in rounds), strict=True)
        ratio = statistics.median(r[name][0] / r["transformers"][0] for r in rounds)
        speed = f"{statistics.median(rates):.0f}", f"{min(rates):.0f} to {max(rates):.0f}"
        print_row(
            name,
            *speed,
            f"{ratio:.2f}",
            f"{statistics.median(syncs):.2f}",
            f"{max(mismatches):.0e}",
        )


if __name__ == "__main__":
    main()
