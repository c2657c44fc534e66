"""Selection of the update to replay, and the result of a replay. Neither writes to the run."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, computed_field

from rollscope import InputError, run_directory
from store.run import Run

SPIKE_METADATA_FILE = "spike.json"
_UPDATES = """
    SELECT step, model, update_index, coalesce(grad_norm, 'nan') AS grad_norm, rollout_ids,
           coalesce((SELECT any_value(value) FROM signals WHERE step = $1 AND name = 'kl_coef'), 0)
               AS kl_coef
    FROM updates WHERE step = $1 AND rollout_ids IS NOT NULL ORDER BY update_index, model DESC"""


@dataclass(frozen=True)
class ReplayableUpdate:
    """An update, and the parameters needed to replay it."""

    step: int
    model: str
    update_index: int
    grad_norm: float
    rollout_ids: list[int]
    kl_coef: float

    @property
    def sortable_norm(self) -> float:
        """The gradient norm, with NaN mapped to infinity."""
        return math.inf if math.isnan(self.grad_norm) else self.grad_norm

    def get_directory(self, run: Path) -> Path:
        return run / run_directory.SPIKES / f"step-{self.step:06d}-{self.model}-{self.update_index}"


def list_spikes(run: Path) -> list[ReplayableUpdate]:
    """Return the spike checkpoints of `run` in step order, skipping unreadable ones."""
    spikes = []
    for file in (run / run_directory.SPIKES).glob(f"step-*/{SPIKE_METADATA_FILE}"):
        try:
            spike = ReplayableUpdate(**json.loads(file.read_text()))
            spikes += [spike] if spike.get_directory(run) == file.parent else []
        except (OSError, ValueError, TypeError):
            continue
    return sorted(spikes, key=lambda spike: (spike.step, spike.update_index))


class _JsonRecord(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")


class RolloutContribution(_JsonRecord):
    rollout_id: int
    share: float | None
    """The rollout's share of the gradient, <g_i, g> / |g|^2. None if g is 0 or not finite."""
    finite: bool
    """Whether its gradient g_i is finite."""
    reward: float | None
    token_texts: list[str]
    token_roles: list[str]
    token_shares: list[float]
    slice: str | None = None


class SliceContribution(_JsonRecord):
    slice: str | None
    share: float
    """The sum of its rollouts' shares. A negative one opposes the update."""
    rollouts: int


class AblationResult(_JsonRecord):
    rollout_ids: list[int]
    grad_norm: float


class ExternalWeights(_JsonRecord):
    """The weights of an external trainer after `step`."""

    step: int
    location: str
    """A checkpoint directory or a model name."""

    def is_exact_for(self, update: ReplayableUpdate) -> bool:
        return (self.step, 0) == (update.step - 1, update.update_index)

    def format_label(self) -> str:
        return f"checkpoint {self.step}" if self.step else "the initial model"


class Replay(_JsonRecord):
    step: int
    model: str
    update_index: int
    origin: str
    grad_norm: float
    recorded_grad_norm: float
    terms: dict[str, float]
    """The contribution of each loss term."""
    rollouts: list[RolloutContribution]
    """Sorted by descending contribution, non-finite gradients first."""
    without: AblationResult | None
    recorded: bool = False
    """Whether the run is an external trainer's.

    Advantages are then not recomputed for `without`.
    """
    approximate: bool = False
    """Whether the replayed weights differ from those at the start of the update."""

    @computed_field
    @property
    def slices(self) -> list[SliceContribution]:
        """The contribution of each slice, largest first. Empty without slices or shares."""
        shares = defaultdict(list)
        for rollout in self.rollouts:
            if rollout.share is not None:
                shares[rollout.slice].append(rollout.share)
        contributions = [
            SliceContribution(slice=name, share=math.fsum(values), rollouts=len(values))
            for name, values in shares.items()
        ]
        return sorted(contributions, key=lambda item: -item.share) if any(shares) else []

    @property
    def mismatch(self) -> float:
        """The relative error of `grad_norm` against the recorded norm. 0 if neither is finite."""
        replayed_norm, recorded_norm = self.grad_norm, self.recorded_grad_norm
        if not (math.isfinite(replayed_norm) and math.isfinite(recorded_norm)):
            return 0.0 if math.isfinite(replayed_norm) == math.isfinite(recorded_norm) else math.inf
        return (
            abs(replayed_norm - recorded_norm) / recorded_norm
            if recorded_norm
            else abs(replayed_norm)
        )


def list_updates(run: Run, step: int) -> list[ReplayableUpdate]:
    """Return the updates of `step`.

    An uncommitted step has only those saved as spike checkpoints.
    """
    recorded = (
        [ReplayableUpdate(**row) for row in run.rows(_UPDATES, [step])] if 0 < step < 2**63 else []
    )
    return recorded or [spike for spike in list_spikes(run.path) if spike.step == step]


def select_update(
    run: Run, step: int, model: str | None = None, index: int | None = None
) -> ReplayableUpdate:
    """Return `step`'s update with the largest gradient norm, filtered by `model` and `index`."""
    info = run.info()
    if not info.forkable:
        raise InputError(
            f"{run.path} has no updates to replay. Train it with Rollscope's trainer, "
            "or with TRL's GRPO or RLOO or verl under: rollscope record --out RUN -- "
            "COMMAND"
        )
    if not (updates := list_updates(run, step)):
        first = (info.fork_step or 0) + 1
        if first <= step <= info.last_step:
            reason = "trained on nothing"
            if info.recorded:
                reason += ", or its loss bypassed the recording hooks, as Liger's and Unsloth's do"
            raise InputError(f"Step {step} {reason}. Choose another --step.")
        if 0 < step < first:
            raise InputError(f"Step {step} is in the parent, {info.parent_name}. Replay it there.")
        raise InputError(f"The run has steps {first} to {info.last_step}. Choose one with --step.")
    matching = [u for u in updates if model in (None, u.model) and index in (None, u.update_index)]
    if not matching:
        models = " and the ".join(dict.fromkeys(update.model for update in updates))
        last = max(update.update_index for update in updates)
        raise InputError(f"Step {step} has updates 0 to {last} of the {models}. Choose among them.")
    return max(matching, key=lambda update: update.sortable_norm)


def find_first_replayable_step(run: Run) -> int | None:
    """Return the first step that can be replayed without a spike checkpoint, or None."""
    info = run.info()
    if info.recorded or not (info.fork_step or (info.config.get("warmup") or {}).get("steps")):
        return 1
    return min((step + 1 for step in run.checkpoints()), default=None)


def read_max_grad_norms(run: Run) -> dict[int, float]:
    """Return the largest gradient norm of each step that has updates. NaN counts as infinity."""
    rows = run.rows(
        "SELECT step, max(if(isnan(grad_norm), 'inf'::DOUBLE, grad_norm)) AS size FROM updates "
        "WHERE rollout_ids IS NOT NULL AND grad_norm IS NOT NULL GROUP BY step"
    )
    spike_norms = {spike.step: spike.sortable_norm for spike in list_spikes(run.path)}
    return dict(sorted((spike_norms | {row["step"]: row["size"] for row in rows}).items()))
