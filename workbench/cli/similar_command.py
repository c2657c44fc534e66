"""The `similar` command."""

import json
from typing import Annotated

import typer

from diagnosis.evidence import Evidence
from diagnosis.text import responses
from rollscope import InputError
from rollscope_core import command_line
from store import Run
from store.read import slices
from trainer.config import require_train_extra
from trainer.config.rollout_settings import DEFAULT_ENCODER
from workbench.cli.slice_options import SliceColumn, SliceName

_MAX_TEXT_COUNT, _MAX_QUOTE_LENGTH = 2000, 300


def main(
    path: command_line.RunPath,
    text: Annotated[str | None, typer.Option(help="Find responses similar to this text.")] = None,
    rollout: Annotated[
        int | None, typer.Option(help="Find responses similar to that of this rollout_id.")
    ] = None,
    count: Annotated[int, typer.Option(min=1, max=100, help="Number of responses to list.")] = 10,
    encoder: Annotated[str, typer.Option(help="A sentence-transformers model.")] = DEFAULT_ENCODER,
    slice_name: SliceName = None,
    slice_by: SliceColumn = None,
    as_json: command_line.AsJson = False,
) -> None:
    """Find the responses closest to a given one by embedding, among those that the diagnosis
    samples.
    """
    require_train_extra("Finding similar responses")
    run = Run(path)
    if rollout is not None:
        rows = run.rows("SELECT response FROM rollouts WHERE rollout_id = ?", [rollout])
        text = rows[0]["response"] if rows else None
    if not text:
        raise InputError("Give --text, or the --rollout of a response that is not empty.")
    run = slices.select_slice(run, slice_name, slice_by)
    with run.snapshot():
        unique_responses = list(
            {r.text: r for r in responses.sample_responses(Evidence(run))}.values()
        )
    if not unique_responses:
        raise InputError(f"{path} has no rollouts. Import its rollout dumps with its log.")
    unique_responses = unique_responses[:: -(-len(unique_responses) // _MAX_TEXT_COUNT)]
    from trainer.retrieval import vectors  # These load FAISS and torch.
    from trainer.retrieval.encoder import TextEncoder

    embeddings = TextEncoder(encoder).encode_queries(
        [text, *(response.text for response in unique_responses)]
    )
    nearest = (
        (unique_responses[row], score)
        for row, score in vectors.find_nearest(embeddings[1:], embeddings[0], count)
    )
    matches = [
        {
            "step": r.step,
            "rollout_id": r.rollout_id,
            "similarity": score,
            "reward": r.reward,
            "text": r.text[:_MAX_QUOTE_LENGTH],
        }
        for r, score in nearest
    ]
    lines = (
        "{similarity:.3f}  step {step}, rollout {rollout_id}: {text!r}".format(**f) for f in matches
    )
    print(json.dumps(matches) if as_json else "\n".join(lines))
