"""Replay of an external trainer's update, from its checkpoint and recorded output gradients."""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor

from rollscope import InputError
from rollscope.hooks import updates
from store import Run
from store.read.decoding import read_batch
from store.replays import AblationResult, ExternalWeights, Replay, ReplayableUpdate
from trainer.config import get_last_launch
from trainer.models import external_checkpoints, packing
from trainer.models.capabilities import detect_capabilities
from trainer.models.network import Network, TokenOutputs
from trainer.models.packing import PackedBatch, PromptRollout
from trainer.replay import attribution, token_attribution
from trainer.replay.restore import select_rollouts
from trainer.replay.truncated_network import TruncatedNetwork

_MICRO_BATCH_TOKENS = 2048
_BATCH_STEP = "SELECT DISTINCT step FROM rollouts WHERE rollout_id IN (SELECT unnest(?))"


def analyze_recorded_update(
    run: Run, target: ReplayableUpdate, weights: ExternalWeights, without: list[int] | None
) -> Replay:
    attribution.validate_rollout_ids(target, without)
    update = _SurrogateUpdate(run, target, _load_network(run, weights))
    grad_norm, tokens, nonfinite_ids = update.compute_gradient_norm(update.items), {}, []
    if not math.isfinite(grad_norm):
        nonfinite_ids = [
            i[1].rollout_id
            for i in update.items
            if not math.isfinite(update.compute_gradient_norm([i]))
        ]
    elif grad_norm > 0:
        tokens, _ = token_attribution.compute_token_contributions(
            update.network, update.items, update.compute_terms, grad_norm, 512
        )
    rollouts, without = attribution.rank_rollouts(
        update.groups, update.items, tokens, nonfinite_ids, without
    )
    remaining_items = [item for item in update.items if item[1].rollout_id not in without]
    return Replay(
        step=target.step,
        model=target.model,
        update_index=target.update_index,
        origin=weights.format_label(),
        grad_norm=grad_norm,
        recorded_grad_norm=target.grad_norm,
        terms={},
        rollouts=rollouts,
        without=AblationResult(
            rollout_ids=without, grad_norm=update.compute_gradient_norm(remaining_items)
        )
        if without
        else None,
        recorded=True,
        approximate=not weights.is_exact_for(target) or update.lacks_support,
    )


def _load_network(run: Run, weights: ExternalWeights) -> Network:
    device, launch = "cuda" if torch.cuda.is_available() else "cpu", get_last_launch(run)
    weights_path = Path(launch["directory"], weights.location)
    if weights_path.is_dir():
        base = external_checkpoints.get_base_model_name(weights_path)
        local = base and Path(launch["directory"], base)
        model = external_checkpoints.load_checkpoint(
            weights_path, device, str(local) if local and local.is_dir() else None
        )
    else:
        model = external_checkpoints.load_full_model(weights.location, device)
    frozen = set(launch.get("frozen") or ())
    for name, weight in model.named_parameters():
        weight.requires_grad &= name not in frozen
    temperature = run.info().config.get("sampling", {}).get("temperature") or 1.0
    return Network(model, detect_capabilities(model, weights.location), torch.float32, temperature)


def _may_use_support(run: Run) -> bool:
    """Whether TRL may have normalized over vLLM's candidates, in a run that did not keep them."""
    settings = run.info().config.get("source_config", {})
    truncates = (settings.get("top_p") or 1) < 1 or max(
        settings.get("top_k") or 0, settings.get("min_p") or 0
    ) > 0
    return truncates and all(map(settings.get, ("use_vllm", "vllm_importance_sampling_correction")))


class _SurrogateUpdate:
    """A recorded update whose surrogate loss is linear in the outputs, with the same gradient."""

    def __init__(self, run: Run, target: ReplayableUpdate, network: Network) -> None:
        self.network = network
        path = updates.get_gradients_path(run.path, target.step)
        try:
            table = pq.read_table(path, filters=[("update_index", "=", target.update_index)])
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}. Copy the whole run again.") from error
        steps = run.rows(_BATCH_STEP, [target.rollout_ids])
        self.groups = groups = [group for row in steps for group in read_batch(run, row["step"])]
        self.items = [
            (prompt, replace(r, loss_mask=np.ones_like(r.loss_mask)))
            for prompt, r in select_rollouts(groups, target.rollout_ids)
        ]
        sizes = {rollout.rollout_id: len(rollout.token_ids) for _, rollout in self.items}
        self._output_gradients = {
            i: defaultdict(lambda n=n: np.zeros(n, np.float32)) for i, n in sizes.items()
        }
        supports: dict[int, list[np.ndarray]] = {}
        self.lacks_support = updates.SUPPORT[0] not in table.column_names and _may_use_support(run)
        for row in updates.convert_rows(table):
            support_sizes = row.get("support_sizes")
            if support_sizes is not None and len(support_sizes):
                ends = np.cumsum(support_sizes)[:-1]
                supports[row["rollout_id"]] = np.split(row["support_ids"], ends)
            self.lacks_support |= support_sizes is not None and not len(support_sizes)
            for name in (name for name in updates.OUTPUTS if row[name] is not None):
                if len(row[name]) != sizes.get(row["rollout_id"]):
                    raise InputError(
                        f"{path} does not match this step's rollouts. Replay another step."
                    )
                self._output_gradients[row["rollout_id"]][name] += row[name]
        if supports.keys() >= sizes.keys():
            self.network = TruncatedNetwork(network, supports)
        self.network.with_entropy = any(
            "entropy" in output_gradients for output_gradients in self._output_gradients.values()
        )

    def compute_terms(self, packed: PackedBatch, outputs: TokenOutputs) -> Tensor:
        loss_terms = []
        for name in updates.OUTPUTS:
            if (output := getattr(outputs, name)) is not None:
                output_gradients = [
                    self._output_gradients[rollout.rollout_id][name] for rollout in packed.rollouts
                ]
                loss_terms.append(
                    output * torch.as_tensor(np.concatenate(output_gradients), device=output.device)
                )
        return torch.stack(loss_terms)

    def compute_gradient_norm(self, items: list[PromptRollout]) -> float:
        """Compute the gradient of `items` on the weights, and return its norm."""
        network = self.network
        network.zero_grad()
        for rows in packing.plan_micro_batches(
            items, _MICRO_BATCH_TOKENS, network.capabilities.shared_row_limit
        ):
            packed = packing.pack_rows(rows, network.device)
            self.compute_terms(packed, network(packed)).sum().backward()
        grads = [weight.grad for weight in network.parameters() if weight.grad is not None]
        return float(torch.nn.utils.get_total_norm(grads))
