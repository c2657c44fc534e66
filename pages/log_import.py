"""Import an external trainer's log, by path or upload, as a run."""

import re
import threading
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from rollscope import InputError, run_directory
from workbench.importers.import_process import ImportProcess
from workbench.jobs import launch
from workbench.render.markup import tag
from workbench.ui import data, elements, header, metric_mapping_form, monitor, query_params

_SUPPORTED_INPUTS = (
    "A trainer's console output, a notebook, trainer_state.json, TensorBoard or W&B files, a table "
    "of metrics, rollout dumps, or an archive of these."
)
_HELP = {"map": "A YAML file that maps your metric names to Rollscope's signals."}
_OPTIONS = "Advanced options"
_FIELDS = {
    "framework": ("Trainer", "Detected, such as verl or trl"),
    "select": ("Run to select from a multi-run table", None),
    "map": ("Path of a metric mapping file", None),
    "slice-by": ("Column to slice by", "Detected, such as data_source or task"),
    "decimal": ("Decimal separator", ", or ."),
}
_FLAG = re.compile(rf"--({'|'.join(_FIELDS)})(?: NAME| , or --decimal \.)?")


@dataclass(frozen=True)
class _ImportRequest:
    paths: list[str]
    uploads: dict[str, BytesIO]
    name: str
    flags: list[str]
    metric_map: str = ""
    """The corrections so far, as YAML."""
    replaced_run: Path | None = None


def main() -> None:
    elements.show_html(elements.build_heading("Import a run"), tag("p.muted", _SUPPORTED_INPUTS))
    form = st.session_state.get("imports-done", 0)  # New keys empty the form after an import.
    with st.form(f"import-{form}", border=False):
        left, right = st.columns(2)
        paths_text = left.text_area(
            "Paths on this machine, one per line",
            placeholder="logs/train.log\nrollout_dumps/\nwandb:entity/project/run-id",
            height=120,
        )
        follow = left.checkbox("Follow the files as they grow")
        pasted_text = left.text_area("Or paste a log or a table", height=120)
        files = right.file_uploader("Or upload files", accept_multiple_files=True)
        validation_files = right.file_uploader(
            "Validation rollout files", accept_multiple_files=True
        )
        name = left.text_input("Run name", placeholder="Default: the first file's name")
        with st.expander(_OPTIONS):
            options = {
                key: st.text_input(label, placeholder=example, help=_HELP.get(key))
                for key, (label, example) in _FIELDS.items()
            }
        is_submitted = st.form_submit_button("Import", type="primary")
    if is_submitted:
        flags = [f"--{key}={value.strip()}" for key, value in options.items() if value.strip()]
        flags += ["--follow"] if follow else []
        uploads = _name_uploads(files, validation_files)
        if pasted_text.strip():
            uploads[f"{len(uploads)}/pasted"] = BytesIO(f"{pasted_text}\n".encode(errors="replace"))
        _submit_request(_ImportRequest(_parse_paths(paths_text), uploads, name.strip(), flags))
    if pending := st.session_state.get("importing"):
        _wait_for_import(form, *pending)
    if failure := st.session_state.get("import-refusal"):
        _show_failure(*failure)
    if done := st.session_state.get("imported"):
        _show_result(*done)
    metric_mapping_form.show_saved_maps()


def _submit_request(request: _ImportRequest) -> None:
    for key in ("imported", "import-refusal"):
        st.session_state.pop(key, None)
    st.session_state["importing"] = _start_import(request), "--follow" in request.flags
    st.session_state["import-request"] = request
    monitor.clear_early_stop()


def _reimport_with_mapping(metric_map: str, replaced_run: Path | None = None) -> None:
    request = st.session_state["import-request"]
    replaced_run = replaced_run or request.replaced_run
    _submit_request(replace(request, metric_map=metric_map, replaced_run=replaced_run))
    st.rerun()


def _parse_paths(paths_text: str) -> list[str]:
    lines = (line.strip().strip("\"'") for line in paths_text.splitlines())
    return [str(Path(line).expanduser()) if line[0] == "~" else line for line in lines if line]


def _name_uploads(
    files: list[UploadedFile], validation_files: list[UploadedFile]
) -> dict[str, BytesIO]:
    """Return uploads by relative path.

    A file name gives a dump's step, and the `validation` directory marks a validation dump.
    """
    prefixed_files = [
        *(("", file) for file in files),
        *(("validation/", file) for file in validation_files),
    ]
    return {
        f"{number}/{prefix}{Path(file.name).name.strip('.')[-200:] or 'log'}": file
        for number, (prefix, file) in enumerate(prefixed_files)
    }


@st.cache_resource
def _get_active_imports() -> tuple[dict[object, ImportProcess], threading.Lock]:
    """The imports of all browser tabs, keyed by their request."""
    return {}, threading.Lock()


def _start_import(request: _ImportRequest) -> ImportProcess:
    paths, uploads, flags = request.paths, request.uploads, request.flags
    if not paths and not uploads:
        raise InputError("Enter a path, upload a file, or paste a log.")
    if "--follow" in flags and uploads:
        raise InputError("An upload cannot be followed. Enter the log's path instead.")
    output, (imports, lock) = data.get_workspace().output, _get_active_imports()
    contents = (hash(file.getvalue()) for file in uploads.values())
    key = (
        output,
        *paths,
        *contents,
        request.name,
        *flags,
        request.metric_map,
        request.replaced_run,
    )
    with lock:
        for old in [other for other, job in imports.items() if not job.is_current]:
            del imports[old]
        if key not in imports:
            if out := request.replaced_run:
                flags = [*flags, "--replace"]
                for old in [other for other, job in imports.items() if job.out == out]:
                    del imports[old]
            else:
                first = Path(paths[0] if paths else next(iter(uploads))).name.removesuffix(".gz")
                name = request.name or launch.generate_unique_name(output, Path(first).stem)
                out = launch.validate_new_run_directory(output, name)
            imports[key] = ImportProcess(paths, uploads, out, flags, request.metric_map)
        return imports[key]


def _wait_for_import(form: int, job: ImportProcess, follows: bool) -> None:
    """Wait for `job`. The page polls a followed log, whose first step may take long."""

    def get_state() -> tuple[bool, bool]:
        return job.is_current and not run_directory.is_run(job.out), launch.is_follower(job.out)

    is_waiting, is_stoppable = state = get_state()
    key = data.get_run_key(job.out) or job.out.name
    if follows and is_waiting:
        data.rerun_on_change(get_state, state)
        elements.show_notice("starting", "Waiting for the log's first step.", f"Following {key}")
        if is_stoppable:
            header.show_stop_buttons(data.get_entry(key, job.out))
        return
    if not run_directory.is_run(job.out) and monitor.show_early_stop_notice(key):
        del st.session_state["importing"]
        return
    with st.spinner("Reading", show_time=True):
        try:
            st.session_state["imported"] = job.out, job.wait_for_run()
        except InputError as error:
            metrics = metric_mapping_form.LogMetrics(job.out.name, job.get_unknown_metrics(), {})
            st.session_state["import-refusal"] = str(error), metrics
            return
        finally:
            del st.session_state["importing"]
    st.session_state["imports-done"] = form + 1
    st.rerun()


def _show_failure(message: str, metrics: metric_mapping_form.LogMetrics) -> None:
    elements.show_error(_replace_flags(message))
    metric_mapping_form.show_mapping_form(metrics, "", True, _reimport_with_mapping)


def _replace_flags(text: str) -> str:
    text = text.replace(" with --map", " below")
    return _FLAG.sub(lambda flag: f"“{_FIELDS[flag[1]][0]}”, under “{_OPTIONS}”", text)


def _show_result(out: Path, summary: str) -> None:
    message = _replace_flags(summary)
    elements.show_notice("finished", message, out.name)
    if key := data.get_run_key(out):
        with st.container(horizontal=True):
            for page, label in (
                ("diagnosis", "Open the diagnosis"),
                ("overview", "Open the curves"),
            ):
                kind = "primary" if page == "diagnosis" else "secondary"
                st.button(
                    label,
                    type=kind,
                    on_click=query_params.navigate_to,
                    args=[page],
                    kwargs={"run": key},
                )
        request = st.session_state["import-request"]
        metric_mapping_form.show_mapping_form(
            metric_mapping_form.LogMetrics.read_run(out),
            request.metric_map,
            "--map" in summary or bool(request.metric_map),
            None
            if "--follow" in request.flags
            else lambda table: _reimport_with_mapping(table, out),
        )


main()
