"""The forms that start an experiment and a sweep."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import streamlit as st

from rollscope import InputError
from rollscope.secrets import REDACTED
from rollscope.trees import flatten_tree
from store import Run
from trainer.config import DEFAULT_RECIPE, list_recipe_names
from workbench.experiments import design as designs
from workbench.jobs import job_set, launch, launch_specs, queue
from workbench.jobs import sweep as sweeps
from workbench.jobs.job_set import Resources
from workbench.jobs.secret_settings import redact_setting, select_secret_settings
from workbench.recording import fork_launcher
from workbench.render.formats import format_count
from workbench.render.markup import tag
from workbench.ui import data, elements, header, query_params


def show_experiment_form() -> None:
    if not (run_directories := data.list_run_directories()):
        header.show_no_runs()
        return
    left, right = st.columns([3, 2], gap="medium")
    with left:
        entry = header.select_run(run_directories, "Parent run")
        arms = _edit_lines(
            "arms",
            "Fixes to test, one arm per line",
            "Leave empty to test the top finding's first suggested fix.",
        )
        seeds = query_params.get_integer("seeds") or designs.DEFAULT_SEEDS
        st.number_input("Seeds", 1, 1000, **query_params.bind_value("seeds", min(seeds, 1000)))
        resources = _edit_resources()
        native_config = (
            entry and entry.info and entry.info.source == "rollscope" and entry.info.config
        )
        stored_settings = flatten_tree(native_config or {})
        secrets = prompt_for_secrets(
            [key for key, value in stored_settings.items() if REDACTED in str(value)]
        )
    if entry is None:
        return
    with right, st.container(border=True):
        try:
            run, rule = Run(entry.path), query_params.get_text("rule") or None
            design = designs.plan_experiment(
                run,
                [designs.parse_arm(arm, run) for arm in arms],
                min(seeds, 1000),
                rule,
                secrets=secrets,
                thresholds=query_params.get_text("thresholds").split(),
            )
        except InputError as error:
            elements.show_error(error)
            return
        run_count = len(design.seeds) * (len(design.arms) + 1)
        summary_lines = [
            f"A control, and {'; '.join(map(designs.format_overrides, design.arms))}.",
            f"{run_count} runs from step {design.start_step} to {design.last_step}.",
            "The arms are compared by their validation reward."
            if design.by_reward
            else f"A run fails if {design.measure.format_condition()}.",
            launch_specs.describe_cost(run, design.start_step, design.last_step, run_count),
            *design.notes,
        ]
        elements.show_html(tag("ul", [tag("li", line) for line in summary_lines]))
        for warning in design.list_warnings():
            elements.show_notice("warning", warning)
        create = partial(
            designs.create_experiment, run=run, design=design, resources=resources, secrets=secrets
        )
        code = design.code
        if design.recorded:  # A link may have filled in the arms.
            settings = (setting for arm in design.arms for setting in designs.as_arguments(arm))
            code = [*code, *filter(fork_launcher.may_name_code, settings)]
        _show_start_button("experiment", entry.path.name, code, secrets, create)


def show_sweep_form() -> None:
    left, right = st.columns([3, 2], gap="medium")
    with left:
        recipes = sorted(list_recipe_names(), key=lambda name: name != DEFAULT_RECIPE)
        recipe = query_params.show_select("Recipe", "recipe", recipes)
        source = query_params.show_text_input("Or a config file", "file").strip() or recipe
        shared_overrides = _edit_lines("set", "Overrides for every run, one per line", "steps=20")
        axes = _edit_lines("grid", "Grid axes, one per line", "optimizer.lr=1e-5,1e-4")
        seeds = query_params.show_text_input("Seeds", "seed_list", placeholder="0-9")
        resources = _edit_resources()
    if not (axes or seeds.strip()):
        with right:
            elements.show_empty_state("Nothing to sweep yet", "Enter a grid axis, seeds, or both.")
        return
    with right, st.container(border=True):
        try:
            template = launch_specs.create_new_run_template(source)
            jobs = sweeps.expand_grid(template, shared_overrides, axes, sweeps.parse_seeds(seeds))
            code = sweeps.list_sweep_code(template, jobs)
        except InputError as error:
            elements.show_error(error)
            return
        names = [tag("code.chip", job.name) for job in jobs[:24]]
        elements.show_html(tag("b", format_count(len(jobs), "run")), tag(".line", names))
        create = partial(job_set.create_job_set, jobs=jobs, resources=resources, code=code)
        _show_start_button(
            "sweep", template.name_stem, code, select_secret_settings(shared_overrides), create
        )


def confirm_trust(code: list[str], form_key: str = "") -> bool:
    if not code:
        return True
    text = f"This runs {' and '.join(code)}, with your permissions."
    elements.show_notice("warning", text, "This config names Python code")
    return st.checkbox("I trust this code", key=f"trust:{form_key}{code}")


def prompt_for_secrets(keys: Sequence[str], form_key: str = "") -> list[str]:
    """Show a password field for each of `keys`, and return the entered `key=value` settings."""
    help_text = "It holds a secret, so it was not stored."
    values = {
        key: st.text_input(
            f"`{key.replace('`', '')}`",
            type="password",
            help=help_text,
            key=f"secret:{form_key}:{key}",
        )
        for key in keys
    }
    return [f"{key}={value}" for key, value in values.items() if value]


def _edit_lines(name: str, label: str, placeholder: str) -> list[str]:
    """Show a text area bound to the query parameter `name`, and return its lines.

    Lines with secrets are kept out of the URL, which may be shared.
    """
    key = f"link-{name}"

    def get_non_secret_text() -> str:
        lines = st.session_state.get(key, "").split("\n")
        return "\n".join(
            line for line in lines if all(redact_setting(w) == w for w in (line, *line.split()))
        )

    if key not in st.session_state or get_non_secret_text() != query_params.get_text(name):
        st.session_state[key] = query_params.get_text(name)
    text = st.text_area(
        label,
        placeholder=placeholder,
        key=key,
        on_change=lambda: query_params.update_params(**{name: get_non_secret_text()}),
    )
    return [line.strip() for line in text.splitlines() if line.strip()]


def _edit_resources() -> Resources:
    left_column, right_column = st.columns(2)
    with right_column:
        gpus = query_params.show_text_input(
            "GPUs of each slot", "gpus", "at_once", placeholder="0,1 2,3"
        ).split()
    concurrency = min(query_params.get_integer("at_once") or len(gpus) or 1, 256)
    left_column.number_input(
        "Concurrent runs", 1, 256, **query_params.bind_value("at_once", concurrency)
    )
    return Resources(concurrency=concurrency, gpus=gpus)


def _show_start_button(
    kind: str, stem: str, code: list[str], secrets: list[str], create: Callable[[Path], None]
) -> None:
    output, ready = data.get_workspace().output, confirm_trust(code)
    name = launch.generate_unique_name(output, f"{stem}-{kind}")
    # The key contains the unique name, which starting consumes, so a double click starts only once.
    if (
        st.button(f"Start the {kind}", f"start:{name}", type="primary", disabled=not ready)
        and ready
    ):
        create(output / name)
        queue.start_detached_queue(output / name, secrets, trusted=bool(code))
        query_params.navigate_to("experiments", folder=output / name)
        st.rerun()
