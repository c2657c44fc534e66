"""The choice between a run's code snapshot and the current code, for a fork or resume."""

from collections.abc import Callable
from typing import NamedTuple

from rollscope_core.code_snapshot import CodeSnapshot
from rollscope_core.formatting import format_list


class SnapshotSelection(NamedTuple):
    snapshot: CodeSnapshot
    is_stored: bool
    """Whether `snapshot` is the run's stored snapshot, as opposed to the current code."""
    edit_notice: str | None
    """If files were edited since the stored snapshot, whether the edits take effect."""


def select_snapshot(
    subject: str,
    stored: CodeSnapshot | None,
    capture_current: Callable[[], CodeSnapshot],
    *,
    use_stored: bool,
) -> SnapshotSelection:
    """Select `stored` if it exists and `use_stored` is set, and otherwise the current code.

    `subject` names the code in the notice.
    """
    modified_files = stored.list_modified_files() if stored else []
    # Python files come first, since the others may be the run's own logs.
    files = format_list(sorted(modified_files, key=lambda name: not name.endswith(".py")))
    if stored and use_stored:
        notice = f"{subject} runs as recorded, without later edits to {files}."
        return SnapshotSelection(stored, True, notice if modified_files else None)
    notice = f"{subject} now runs with the edits to {files}."
    return SnapshotSelection(capture_current(), False, notice if modified_files else None)
