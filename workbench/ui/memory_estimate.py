"""`rollscope plan` for the config that is about to be launched."""

import json
import tempfile
from pathlib import Path
from typing import Any

import streamlit as st

from rollscope import InputError
from rollscope.secrets import redact_tree
from trainer.config import RunConfig
from workbench.jobs import subcommands
from workbench.render.markup import tag
from workbench.ui import elements


def show_memory_estimate(config: RunConfig) -> None:
    with st.expander("GPU memory estimate", type="compact"):
        with elements.create_row():
            gpus = st.number_input("GPUs", 1, 4096, 1, key="plan-gpus")
            memory = st.number_input("Memory per GPU (GB)", 1, 10_000, 80, key="plan-memory")
            is_requested = st.toggle("Estimate", key="plan-asked")
        if not is_requested:
            return
        try:
            report = _estimate_memory(json.dumps(redact_tree(config.to_dict())), gpus, memory)
        except InputError as error:
            elements.show_notice("failed", str(error))
            return
        if report["fits"]:
            elements.show_html(tag("p", tag("b", report["summary"])))
        else:
            elements.show_notice("warning", report["summary"], "Memory")
        _show_table(report["phases"])
        elements.show_note(" ".join(report["notes"]))


def _show_table(phases: dict[str, dict[str, float]]) -> None:
    names = dict.fromkeys(name for component_sizes in phases.values() for name in component_sizes)
    sorted_names = sorted(names, key=lambda name: name.startswith("CUDA"))
    rows = [
        (name, [component_sizes.get(name) for component_sizes in phases.values()])
        for name in sorted_names
    ]
    rows.append(("total", [sum(component_sizes.values()) for component_sizes in phases.values()]))
    cells = [
        tag("tr", tag("td", name), [elements.build_number_cell(size, _format_gb) for size in sizes])
        for name, sizes in rows
    ]
    elements.show_html(
        elements.build_table(["GB on each GPU", *(f">{p.title()}" for p in phases)], cells)
    )


def _format_gb(size: float | None) -> str:
    return "" if size is None else f"{size:.1f}"


@st.cache_data(max_entries=32, ttl=600, show_spinner="Reading the model's config.json")
def _estimate_memory(config: str, gpus: int, memory: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="rollscope-") as directory:
        (file := Path(directory, "config.json")).write_text(config)
        options = [f"--gpus={gpus}", f"--gpu-memory={memory}", "--json"]
        command = [*subcommands.ROLLSCOPE_ARGUMENTS, "plan", str(file), *options]
        return json.loads(subcommands.run_json_command(command))
