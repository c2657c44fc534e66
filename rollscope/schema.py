"""The tables of a run store, from which the DDL, the spool's Arrow types and the reference derive.

Rows are stored in the `raw` schema, with the attempt that wrote them. Views expose them under the
public names.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

FORMAT_VERSION = 3
"""The version of both the store and its spool files. `store.migrations` reads older ones."""


class Column(NamedTuple):
    name: str
    type: str
    comment: str


@dataclass(frozen=True)
class TableSchema:
    name: str
    comment: str
    columns: tuple[Column, ...]

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]


def _define_table(name: str, comment: str, *columns: tuple[str, str, str]) -> TableSchema:
    return TableSchema(name, comment, tuple(Column(*column) for column in (*columns, _ATTEMPT)))


_ATTEMPT = ("attempt", "INTEGER", "Attempt that wrote the row: 1, then one more for each resume.")
_STEP = ("step", "BIGINT", "Step, from 1. Evaluation before training is step 0.")
_GROUP = ("group_id", "BIGINT", "Group, unique within the run.")
_ROLLOUT = ("rollout_id", "BIGINT", "Rollout, unique within the run.")
_TURN = ("turn", "INTEGER", "Turn of the rollout, from 0.")
_UPDATE = ("update_index", "INTEGER", "Update within the step, from 0, counted per model.")
_MODEL = ("model", "VARCHAR", "`policy` or `critic`.")
_KEPT = ("kept", "BOOLEAN", "Whether it went into the batch.")
_VERSION = ("policy_version", "BIGINT", "Steps finished by the oldest weights that sampled it.")
_SLICE = ("slice", "VARCHAR", "Task, data source or environment. NULL where there is none.")
_VALUE = ("value", "DOUBLE", "The value. NaN and infinity are kept; NULL is not measured.")

RUN = _define_table(
    "run",
    "The run. One row.",
    ("run_id", "VARCHAR", "Identifier, which is unchanged when the directory is moved or renamed."),
    ("name", "VARCHAR", "Name given at the start."),
    ("config", "JSON", "Resolved config. The public view shows the latest attempt's."),
    ("parent_run_id", "VARCHAR", "Run that this one was forked from."),
    ("fork_step", "BIGINT", "Last step taken from the parent."),
    ("format_version", "INTEGER", "Version of the store's format."),
    ("parent_name", "VARCHAR", "Name of the parent."),
    ("changes", "JSON", "Settings that differ from the parent's, each as [old, new]."),
    ("source", "VARCHAR", "Trainer that produced the run."),
    ("synthetic", "BOOLEAN", "True if the rows were generated and come from no training."),
    ("created_at", "TIMESTAMP", "When the store was created, in UTC."),
)
ATTEMPTS = _define_table(
    "attempts",
    "One row per start or resume.",
    ("start_step", "BIGINT", "Steps finished when it began. Later rows before it are superseded."),
    ("started_at", "TIMESTAMP", "When it began, in UTC."),
    ("config", "JSON", "Resolved config."),
    ("versions", "JSON", "Python and library versions."),
    ("hardware", "JSON", "CPU, memory, threads and GPUs."),
    ("git", "JSON", "Commit, branch and changed files of the working directory's repository."),
    ("launch", "JSON", "Processes, Accelerate settings, devices, model revision and data hash."),
)
STEPS = _define_table(
    "steps",
    "One row per committed step.",
    _STEP,
    ("finished_at", "TIMESTAMP", "When the step was committed, in UTC."),
)
METRICS = _define_table(
    "metrics",
    "Every logged scalar, under the trainer's own names.",
    _STEP,
    ("name", "VARCHAR", "Name as logged."),
    _VALUE,
)
SIGNALS = _define_table(
    "signals",
    "Scalars under Rollscope's names, which mean the same for every trainer.",
    _STEP,
    ("name", "VARCHAR", "Name of the signal."),
    _VALUE,
    ("inherited", "BOOLEAN", "Copied from the parent of a fork."),
)
SLICE_SIGNALS = _define_table(
    "slice_signals",
    "The signals of each slice, by the formulas of `signals` over that slice's rollouts alone.",
    _STEP,
    ("slice", "VARCHAR", "Task, data source, environment or validation set."),
    ("name", "VARCHAR", "Name of the signal."),
    _VALUE,
    ("inherited", "BOOLEAN", "Copied from the parent of a fork."),
)
DATASET_ROWS = _define_table(
    "dataset_rows",
    "One row per distinct dataset row that was sampled, for training or validation.",
    ("row_id", "VARCHAR", "Hash of the row's content."),
    ("prompt", "JSON", "The columns that hold the prompt, before any template."),
    (
        "metadata",
        "JSON",
        "The other columns. A binary or large value is described by its size and hash.",
    ),
)
GROUPS = _define_table(
    "groups",
    "One row per prompt group, including dropped ones.",
    _STEP,
    _GROUP,
    ("prompt_id", "VARCHAR", "Hash of the source prompt: the same in every step and run."),
    _KEPT,
    (
        "drop_reason",
        "VARCHAR",
        "The filter's strategy, `surplus`, `stale`, `token_budget` or as a rollout's.",
    ),
    ("prompt", "VARCHAR", "The prompt as the model saw it."),
    ("prompt_token_ids", "INTEGER[]", "Its exact tokens."),
    ("answer", "VARCHAR", "Reference answer."),
    ("refill_round", "INTEGER", "Round of dynamic sampling within the step, from 0."),
    ("size", "INTEGER", "Rollouts in the group."),
    ("reward_mean", "DOUBLE", "Mean of its finite rewards."),
    ("reward_std", "DOUBLE", "Their sample std. NULL with fewer than two."),
    ("tokens", "BIGINT", "Response tokens in the group."),
    ("seconds", "DOUBLE", "Its share of the time spent on generation, tools and reward."),
    _SLICE,
    ("row_id", "VARCHAR", "Its row in `dataset_rows`."),
    ("row_index", "BIGINT", "Index of that row in its dataset, from 0."),
)
ROLLOUTS = _define_table(
    "rollouts",
    "One row per rollout, including dropped ones, under the step that trained on it or dropped it.",
    _STEP,
    _ROLLOUT,
    _GROUP,
    ("prompt", "VARCHAR", "The prompt as the model saw it."),
    ("response", "VARCHAR", "The response, without special tokens."),
    ("reward", "DOUBLE", "Reward as the task gave it. NULL if the reward raised."),
    _KEPT,
    (
        "finish_reason",
        "VARCHAR",
        "`stop` or `length`; for an agent also `max_turns`, `context_overflow`, `timeout`, "
        "`server_error` or `environment_error`.",
    ),
    _VERSION,
    ("prompt_id", "VARCHAR", "Hash of the source prompt."),
    (
        "drop_reason",
        "VARCHAR",
        "Its group's reason, `reward_error`, `tool_error` or `rollout_failure`.",
    ),
    ("reward_error", "VARCHAR", "Why the reward is missing or not finite."),
    ("score", "DOUBLE", "Reward after bias, scale, clipping and normalization."),
    ("advantage", "DOUBLE", "Mean advantage of its trained tokens."),
    ("response_tokens", "INTEGER", "Tokens in the response, of every role."),
    ("trained_tokens", "INTEGER", "Those that enter the loss."),
    ("kl", "DOUBLE", "k1 to the reference, summed over trained tokens."),
    ("kl_k2", "DOUBLE", "The same with the k2 estimator."),
    ("kl_k3", "DOUBLE", "The same with the k3 estimator."),
    (
        "sampler_gap",
        "DOUBLE",
        "Training-inference mismatch: logp_sampler - logp_old, summed over trained tokens.",
    ),
    ("entropy", "DOUBLE", "Mean entropy of its tokens."),
    ("rank", "INTEGER", "Process that generated it."),
    ("queue_seconds", "DOUBLE", "Time spent waiting to start or to be trained on."),
    ("generation_seconds", "DOUBLE", "Its share, by tokens, of its generation call."),
    ("tool_seconds", "DOUBLE", "Its share of the time spent in tools."),
    ("reward_seconds", "DOUBLE", "Its share of its reward call."),
    _SLICE,
    ("generated_tokens", "INTEGER", "Tokens that the model wrote."),
    ("sampler_gap_abs", "DOUBLE", "Mean of |logp_sampler - logp_old| over trained tokens."),
    (
        "masked_fraction",
        "DOUBLE",
        "Fraction of trained tokens that an importance-sampling correction gave weight 0.",
    ),
    ("is_episode", "BOOLEAN", "Whether tools or an environment were available to it."),
    (
        "failure",
        "VARCHAR",
        "The policy's `wrong_answer`, `malformed_call`, `turn_limit` or `truncation`, or the "
        "infrastructure's `timeout`, `tool_error`, `grader_error` or `server_error`. NULL if no "
        "failure is evident.",
    ),
    ("failure_source", "VARCHAR", "`policy` or `infrastructure`."),
)
REWARD_COMPONENTS = _define_table(
    "reward_components",
    "One row per component of a rollout's reward.",
    _STEP,
    _ROLLOUT,
    ("name", "VARCHAR", "Name of the component, as the reward function returned it."),
    _VALUE,
)
TOKENS = _define_table(
    "tokens",
    "One row per response token. Dropped rollouts have only what the sampler measured, and "
    "observations have no measurements.",
    _STEP,
    _ROLLOUT,
    ("position", "INTEGER", "Position in the response, from 0."),
    ("token_id", "INTEGER", "Id in the tokenizer's vocabulary."),
    ("text", "VARCHAR", "The token as text."),
    ("role", "VARCHAR", "`generated`, `padding` or `observation`."),
    ("trained", "BOOLEAN", "Whether it entered the loss."),
    ("logp_sampler", "FLOAT", "Log-probability under the sampler, as processed. 0 if forced."),
    ("logp_old", "FLOAT", "Log-probability under the trainer's policy, before the step."),
    ("logp_ref", "FLOAT", "Log-probability under the reference model."),
    ("entropy", "FLOAT", "Entropy of the trainer's policy over the whole vocabulary, in nats."),
    ("value", "FLOAT", "The critic's value before the token, before the step."),
    ("advantage", "FLOAT", "Advantage given to the update, before any minibatch whitening."),
    ("value_target", "FLOAT", "The critic's target: the return from GAE."),
    ("kl_penalty", "FLOAT", "Coefficient times the configured KL estimator."),
    _TURN,
    _VERSION,
    ("sampler_temperature", "FLOAT", "Temperature behind logp_sampler."),
    ("trainer_temperature", "FLOAT", "Temperature behind logp_old, logp_ref and entropy."),
    ("importance_weight", "FLOAT", "Weight from an importance-sampling correction. 0 if masked."),
)
TURNS = _define_table(
    "turns",
    "One row per turn. A single-turn rollout has one, whose action is the response.",
    _STEP,
    _ROLLOUT,
    _TURN,
    ("action", "VARCHAR", "What the model wrote."),
    ("observation", "VARCHAR", "What the environment answered."),
    (
        "outcome",
        "VARCHAR",
        "`search`, `tool`, `tool_error`, `step`, `answer`, `malformed`, or the rollout's finish "
        "reason.",
    ),
    ("reward", "DOUBLE", "Reward of this turn alone."),
    ("context_token_ids", "INTEGER[]", "Exact context; NULL if the prompt and all turns so far."),
    ("seconds", "DOUBLE", "Wall time of the turn: its generation, then its tools."),
    ("reasoning", "VARCHAR", "The model's reasoning, if the trainer keeps it apart from `action`."),
)
RETRIEVALS = _define_table(
    "retrievals",
    "One row per retrieved passage.",
    _STEP,
    _ROLLOUT,
    _TURN,
    ("query", "VARCHAR", "The search query."),
    ("rank", "INTEGER", "Rank of the passage, from 1."),
    ("passage_id", "VARCHAR", "Its id in the corpus."),
    ("score", "DOUBLE", "The retriever's score."),
    ("seconds", "DOUBLE", "Latency of the query."),
    ("title", "VARCHAR", "Title of the passage."),
    ("text", "VARCHAR", "Its text."),
    ("gold", "BOOLEAN", "Whether it is one of the question's gold passages."),
)
TOOL_CALLS = _define_table(
    "tool_calls",
    "One row per call of a tool, of a search, or of an environment's `step`.",
    _STEP,
    _ROLLOUT,
    _TURN,
    ("call_index", "INTEGER", "Call within the turn, from 0."),
    ("name", "VARCHAR", "The tool that the model named, `search` or `step`."),
    ("arguments", "VARCHAR", "Its arguments as JSON. NULL for `step`, which gets the action."),
    (
        "result",
        "VARCHAR",
        "The tool's output, as the model received it. NULL for `search` and `step`.",
    ),
    ("error", "VARCHAR", "Why the call failed. NULL if it did not."),
    ("seconds", "DOUBLE", "Wall time of the call."),
    ("error_kind", "VARCHAR", "`timeout`, `tool_error`, `malformed_call` or `unknown_tool`."),
)
UPDATES = _define_table(
    "updates",
    "One row per optimizer step.",
    _STEP,
    _UPDATE,
    _MODEL,
    ("loss", "DOUBLE", "Total loss."),
    ("grad_norm", "DOUBLE", "Norm of the gradient, before clipping."),
    ("lr", "DOUBLE", "Learning rate that the optimizer used."),
    ("applied", "BOOLEAN", "False if the update was skipped, as a non-finite one is."),
    ("epoch", "INTEGER", "Pass over the batch, from 0."),
    ("rollout_ids", "BIGINT[]", "The minibatch, in order."),
    ("tokens", "BIGINT", "Trained tokens in it."),
    ("policy_loss", "DOUBLE", "Clipped policy loss."),
    ("value_loss", "DOUBLE", "Clipped value loss, unweighted."),
    ("kl_loss", "DOUBLE", "KL loss term, unweighted."),
    ("entropy", "DOUBLE", "Mean entropy of the tokens."),
    ("clip_fraction", "DOUBLE", "Fraction of tokens whose policy loss was clipped."),
    ("value_clip_fraction", "DOUBLE", "Fraction of tokens whose value loss was clipped."),
    (
        "capped_fraction",
        "DOUBLE",
        "Fraction of tokens whose importance-sampling weight exceeded the cap.",
    ),
    ("approx_kl_old", "DOUBLE", "Token mean of k2 between the current and the old policy."),
    ("ratio_max", "DOUBLE", "Largest probability ratio of the current to the old policy."),
    ("advantage_mean", "DOUBLE", "Mean advantage as the loss saw it."),
)
GRAD_NORMS = _define_table(
    "grad_norms",
    "An update's gradient norm by layer and by loss term.",
    _STEP,
    _UPDATE,
    _MODEL,
    ("kind", "VARCHAR", "What the parts are: `layer` or `term`."),
    ("name", "VARCHAR", "The part."),
    ("grad_norm", "DOUBLE", "Norm of its gradient, before clipping."),
)
TIMINGS = _define_table(
    "timings",
    "One row per timed phase. The phases of a step do not overlap.",
    _STEP,
    ("phase", "VARCHAR", "What the trainer was doing."),
    ("seconds", "DOUBLE", "Wall time on the main process."),
)
CHECKPOINTS = _define_table(
    "checkpoints",
    "One row per checkpoint. The view excludes deleted checkpoints.",
    _STEP,
    ("path", "VARCHAR", "Its directory, relative to the run's."),
    ("bytes", "BIGINT", "Size on disk."),
    ("reason", "VARCHAR", "`schedule`, `final`, `stop`, `fork` or `warmup`."),
)
EVENTS = _define_table(
    "events",
    "What happened to the run, in every attempt.",
    ("step", "BIGINT", "Step under way, or the last one finished."),
    ("time", "TIMESTAMP", "When, in UTC."),
    ("kind", "VARCHAR", "Such as `start`, `resume`, `warning`, `exception`, `stop`, `finish`."),
    ("message", "VARCHAR", "What happened."),
    ("rank", "INTEGER", "Process that reported it."),
    ("phase", "VARCHAR", "Phase that was open."),
    ("details", "JSON", "Structured details, such as a traceback."),
)
IMPORTS = _define_table(
    "imports",
    "One row per imported file, or per read of a followed file.",
    ("path", "VARCHAR", "The file."),
    ("format", "VARCHAR", "Its format."),
    ("framework", "VARCHAR", "Trainer that wrote it."),
    ("bytes_read", "BIGINT", "How far it was read."),
    ("details", "JSON", "What was skipped, and why."),
)
COMMITS = _define_table(
    "commits",
    "Spool files already ingested, so that none is ingested twice.",
    ("name", "VARCHAR", "Name of the spool file."),
)

_ROLLOUT_TABLES = (GROUPS, ROLLOUTS, REWARD_COMPONENTS, TOKENS, TURNS, RETRIEVALS, TOOL_CALLS)
_EVAL_TABLES = tuple(
    replace(
        table, name=f"eval_{table.name}", comment=f"The columns of `{table.name}`, for validation."
    )
    for table in _ROLLOUT_TABLES
)
TABLES = {
    table.name: table
    for table in (
        *(RUN, ATTEMPTS, STEPS, METRICS, SIGNALS, SLICE_SIGNALS, DATASET_ROWS),
        *_ROLLOUT_TABLES,
        *(UPDATES, GRAD_NORMS, TIMINGS, CHECKPOINTS, EVENTS, IMPORTS, COMMITS),
        *_EVAL_TABLES,
    )
}
