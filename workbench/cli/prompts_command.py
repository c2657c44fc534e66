"""The `prompts` command."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

from diagnosis.analyses import prompts
from rollscope import InputError
from rollscope.strict_json import to_strict_json
from rollscope_core import command_line
from rollscope_core.formatting import printable
from store import Run
from store.read import slices
from store.sql.console import QueryResult
from workbench.analysis import dataset_export, prompt_selection
from workbench.analysis.prompt_selection import CATEGORY_MEANINGS, SUSPECT_LABEL
from workbench.cli import terminal
from workbench.cli.slice_options import SliceColumn, SliceName
from workbench.render.formats import format_count

_LISTED_COUNT, _PROMPT_CHARACTERS = 20, 60


def main(
    path: command_line.RunPath,
    min_pass_rate: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Select prompts with at least this pass rate."),
    ] = None,
    max_pass_rate: Annotated[
        float | None, typer.Option(min=0, max=1, help="Select prompts with at most this pass rate.")
    ] = None,
    category: Annotated[
        list[str] | None,
        typer.Option(help=f"Select a category; repeatable: {', '.join(CATEGORY_MEANINGS)}."),
    ] = None,
    pass_reward: Annotated[
        float | None,
        typer.Option(
            help="The lowest passing reward [default: a correctness component decides, or else "
            "the top quarter of the slice's reward range passes]."
        ),
    ] = None,
    validation: Annotated[
        bool, typer.Option("--validation", help="List the validation prompts.")
    ] = False,
    slice_name: SliceName = None,
    slice_by: SliceColumn = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the selected dataset rows: .jsonl, .csv or .parquet."
        ),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Overwrite --out if it exists.")
    ] = False,
    as_json: command_line.AsJson = False,
) -> None:
    """List each prompt's pass rate over training, and export a selection as a dataset."""
    categories = category or []
    if unknown := [name for name in categories if name not in CATEGORY_MEANINGS]:
        raise InputError(f"'{unknown[0]}' is not a category. Use: {', '.join(CATEGORY_MEANINGS)}.")
    if max_pass_rate is not None and (min_pass_rate or 0) > max_pass_rate:
        raise InputError(
            f"--min-pass-rate {min_pass_rate} exceeds --max-pass-rate {max_pass_rate}."
        )
    if out and out.suffix.lower() not in dataset_export.SUFFIXES:
        raise InputError(f"{out} must end in one of: {', '.join(dataset_export.SUFFIXES)}.")
    if out and out.expanduser().exists() and not replace:
        raise InputError(f"{out} exists. Choose another --out, or add --replace.")
    run = slices.select_slice(Run(path), slice_name, slice_by)
    with run.snapshot():
        table = prompts.compute_pass_rates(run, validation, pass_reward)
        if table.prompts.empty:
            kind = "validation" if validation else "training"
            raise InputError(f"{path} has no {kind} rollouts with a reward.")
        suspects = prompts.find_suspect_labels(run, table)
        selected = prompt_selection.select_prompts(
            table, categories, min_pass_rate, max_pass_rate, suspects
        )
        if out:
            _export_rows(run, selected, validation, out)
        counts = table.prompts["category"].value_counts(sort=False).to_dict()
        counts[SUSPECT_LABEL] = len(suspects)
        if as_json:
            rows = prompts.add_prompt_text(run, selected, validation).drop(columns="group_id")
            result = {"criteria": list(map(asdict, table.criteria)), "counts": counts}
            print(
                json.dumps(to_strict_json(result | {"prompts": prompt_selection.to_records(rows)}))
            )
            return
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        print(f"{format_count(len(table.prompts), 'prompt')}: {summary}.")
        print(printable(prompt_selection.describe_criteria(table.criteria)))
        if not out:
            _print_prompts(run, selected, validation)


def _export_rows(run: Run, selected: pd.DataFrame, validation: bool, out: Path) -> None:
    dataset = dataset_export.read_dataset_rows(run, selected.index.tolist(), validation)
    dataset_export.write_dataset(dataset, out.expanduser())
    message = f"Wrote {format_count(dataset.row_count, 'row')} to {out}."
    print(*dataset.notes, message, sep="\n", file=sys.stderr)


def _print_prompts(run: Run, selected: pd.DataFrame, validation: bool) -> None:
    listed = prompts.add_prompt_text(run, selected[:_LISTED_COUNT], validation, _PROMPT_CHARACTERS)
    remainder = f" These {len(listed)} pass least often; --json lists all."
    print(f"\n{len(selected):,} selected.{remainder if len(selected) > len(listed) else ''}")
    columns = ["pass_rate", "rollouts", "category", "slice", "prompt", "answer", "agreed_answer"]
    listed = listed[columns].dropna(axis="columns", how="all").round({"pass_rate": 2})
    rows = [
        tuple("" if value is None else value for value in row.values())
        for row in prompt_selection.to_records(listed)
    ]
    if rows:
        terminal.print_table(QueryResult(list(listed.columns), rows))
