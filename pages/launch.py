"""Start a run, fork one from a checkpoint, or resume one; and watch what was launched."""

import shlex
from collections.abc import Callable
from functools import partial

import streamlit as st

from rollscope import InputError
from store import Run
from trainer.config import (
    DEFAULT_RECIPE,
    flatten_config,
    list_recipe_names,
    require_train_extra,
)
from workbench.jobs import launch, launch_specs
from workbench.jobs.backends import get_backend
from workbench.jobs.launch_specs import LaunchPreview, LaunchTemplate
from workbench.jobs.secret_settings import redact_setting
from workbench.render.markup import tag, with_link
from workbench.ui import (
    data,
    elements,
    header,
    memory_estimate,
    monitor,
    query_params,
    run_details,
)
from workbench.ui.job_forms import confirm_trust
from workbench.ui.settings_form import COMMON_KEYS, edit_settings, show_changes_table

_MODES = {"new": "New run", "fork": "Fork", "resume": "Resume"}
_HINTS = {
    "new": "Train from a recipe or a config file.",
    "fork": "Start a new run from a checkpoint, with overrides. The parent is not changed.",
    "resume": "Continue the run in place, from its last checkpoint.",
}
_CONFIG_FILE_OPTION = "A config file…"
_RECENT_LAUNCH_COUNT = 3


def main() -> None:
    with elements.create_row():
        mode = query_params.show_segments("Launch mode", "mode", _MODES, "set", "checkpoint")
        elements.show_note(_HINTS[mode])
    left, right = st.columns([13, 8], gap="medium")
    with left:
        show_review = _show_form(mode)
    if show_review:
        with right, st.container(border=True):
            show_review()
    _show_recent_launches()


def _show_form(mode: str) -> Callable[[], None] | None:
    """Draw the form, and return the function that draws its review panel."""
    try:
        if mode == "new":
            require_train_extra()
        template = _select_new_run_template() if mode == "new" else _select_run_template(mode)
    except InputError as error:
        elements.show_error(error)
        return None
    if template is None:
        return None
    overrides = _edit_overrides(mode, template) if template.accepts_overrides else []
    return partial(_show_review, mode, template, overrides)


def _edit_overrides(mode: str, template: LaunchTemplate) -> list[str]:
    keys, base = COMMON_KEYS[mode], template.base_settings
    if (source_keys := template.source_keys) is None:
        base = flatten_config(base)
    else:
        keys = [source_keys[key] for key in keys if key in source_keys]
    form_key = " ".join(template.arguments[:2])
    overrides = edit_settings(form_key, keys, base, template.suggested_overrides)
    with st.expander("Base config", type="compact"):
        run_details.show_config(template.base_settings, {})
    return overrides


def _select_new_run_template() -> LaunchTemplate | None:
    options = [
        *sorted(list_recipe_names(), key=lambda name: name != DEFAULT_RECIPE),
        _CONFIG_FILE_OPTION,
    ]
    left_column, right_column = st.columns(2)
    with left_column:
        source = query_params.show_select("Recipe", "recipe", options, "set")
    if source == _CONFIG_FILE_OPTION:
        with right_column:
            source = query_params.show_text_input("Path of a YAML config", "file", "set").strip()
    return launch_specs.create_new_run_template(source) if source else None


def _select_run_template(mode: str) -> LaunchTemplate | None:
    if not (run_directories := data.list_run_directories()):
        header.show_no_runs()
        return None
    left_column, right_column = st.columns(2)
    with left_column:
        run = header.select_run(run_directories, "Parent" if mode == "fork" else "Run to resume")
    if run is None:
        return None
    if run.info is None:
        raise InputError(run.error or f"{run.key} has recorded nothing to continue from.")
    if not run.info.forkable:
        text = (
            f"It was imported from {run.info.source}. TRL and verl runs can be forked if "
            "trained under rollscope record."
        )
        elements.show_empty_state(f"{run.key} cannot be continued here", text)
        return None
    backend = get_backend(Run(run.path))
    backend.require_trainer("training")
    steps = backend.list_start_steps()[::-1]
    if mode == "resume":
        if launch.get_status(run) in launch.ACTIVE_STATUSES:
            raise InputError(f"{run.key} is still training. Stop it first, or fork it.")
        right_column.selectbox("From", steps[:1], format_func=_format_checkpoint, disabled=True)
        return backend.create_resume_template(steps[0])
    requested_step = query_params.get_integer("checkpoint")
    step = next(
        (step for step in steps if requested_step is None or step <= requested_step), steps[-1]
    )
    right_column.selectbox(
        "From", steps, format_func=_format_checkpoint, **query_params.bind_value("checkpoint", step)
    )
    if requested_step is not None and requested_step != step:
        elements.show_notice(
            "info",
            f"The run has no checkpoint at step {requested_step}, so this starts from step {step}.",
        )
    else:
        query_params.update_params(checkpoint=step)
    return backend.create_fork_template(step)


def _format_checkpoint(step: int) -> str:
    return f"The checkpoint after step {step}" if step else "The initial model (step 0)"


def _show_review(mode: str, template: LaunchTemplate, arguments: list[str]) -> None:
    output, run, ready = data.get_workspace().output, template.resumed_directory, False
    trust_arguments: list[str] = []
    command, default_name = list(arguments), launch.generate_unique_name(output, template.name_stem)
    try:
        if run is None:
            name = st.text_input(
                "Name", placeholder=default_name, key=f"name:{template.name_stem}"
            ).strip()
            run = launch.validate_new_run_directory(output, name or default_name)
            command += ["--out", str(run)]
        preview = template.preview_launch(arguments)
        _show_preview(template, preview)
        if config := preview.native_config:
            memory_estimate.show_memory_estimate(config)
            if template.start and config.steps:
                parent_directory, start_step = template.start
                elements.show_note(
                    launch_specs.describe_cost(Run(parent_directory), start_step, config.steps)
                )
        if template.start and preview.code:
            trust_arguments.append(launch.TRUST_CODE_FLAG)
        ready = confirm_trust([*preview.code, *preview.code_overrides]) and all(
            note.kind != "missing" for note in preview.notes
        )
    except InputError as error:
        elements.show_error(error)
    label = {"new": "Start the run", "fork": "Start the fork", "resume": "Resume the run"}[mode]
    # The key contains the unique name, which a launch consumes, so a double click starts only one
    # run.
    is_clicked = st.button(
        label, f"start:{default_name}", type="primary", disabled=not ready, width="stretch"
    )
    if is_clicked and ready and run:
        launch.start_trainer(
            run, [*template.arguments, *command, *trust_arguments], resume=mode == "resume"
        )
        query_params.navigate_to("overview", run=data.get_run_key(run))
        st.rerun()
    if ready and template.cli_arguments:
        with st.expander("Equivalent command", type="compact"):
            line = shlex.join(
                ["rollscope", *map(redact_setting, [*template.cli_arguments, *command])]
            )
            st.code(line, language=None, wrap_lines=True)


def _show_preview(template: LaunchTemplate, preview: LaunchPreview) -> None:
    changed_settings = preview.changes
    show_changes_table(changed_settings)
    if command := template.recorded_command:
        command_line = tag("code", str(command))
        elements.show_html(tag("p.muted", "It runs ", command_line, f" in {command.directory}."))
    changed_key_prefixes = tuple(f"{key}: " for key in changed_settings)
    minor_notes = []
    for note in preview.notes:
        if note.kind in ("missing", "warning"):
            elements.show_notice(note.kind, note.text, note.kind.title())
        elif not (note.kind == "note" and note.text.startswith(changed_key_prefixes)):
            minor_notes.append(tag("li", str(note)))
    if minor_notes:
        summary = tag("summary", f"Notes on this config ({len(minor_notes)})")
        elements.show_html(tag("details", summary, tag("ul.sub", minor_notes)))


def _show_recent_launches() -> None:
    def list_recent_launches() -> list[tuple[str, object]]:
        run_directories = data.list_run_directories()
        times = {
            key: launch_time
            for key, path in run_directories.items()
            if (launch_time := launch.get_launch_time(path))
        }
        newest = sorted(times, key=times.__getitem__, reverse=True)[:_RECENT_LAUNCH_COUNT]
        return [(key, launch.get_lifecycle_key(run_directories[key])) for key in newest]

    data.rerun_on_change(list_recent_launches)
    run_directories = data.list_run_directories()
    runs = [
        data.get_entry(key, run_directories[key])
        for key, _ in list_recent_launches()
        if key in run_directories
    ]
    if runs:
        elements.show_html(
            elements.build_heading("Recent launches", "they continue if the workbench closes")
        )
    for index, run in enumerate(runs):
        status = launch.get_status(run)
        with st.container(border=True):
            with elements.create_row():
                name = with_link(tag("span.link", run.key), "overview", run=run.key)
                elements.show_clickable(
                    tag(".line", name, elements.build_badge(status)), f"launched-{index}"
                )
                if status in launch.ACTIVE_STATUSES:
                    header.show_stop_buttons(run)
            if status not in ("finished", "stopped"):
                monitor.show_launch_state(run, status, key=f"launch-log-{index}")


main()
