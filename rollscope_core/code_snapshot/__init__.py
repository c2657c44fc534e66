"""The user's code as it was when a run started, so that a fork can run it again.

    snapshot = create_snapshot(Path.cwd(), references=command, import_paths=python_path)
    snapshot.save(run_directory)                  # RUN/code/<snapshot.id>/; record the id
    snapshot = load_snapshot(run_directory, snapshot_id)
    with check_out(snapshot, fork_directory / WORKING_DIRECTORY) as checkout:
        subprocess.run([checkout.map_paths(word) for word in command], cwd=checkout.directory)

The id is a hash of the snapshot's content, so a signature of the id covers the code.
"""

from rollscope_core.code_snapshot.checkout import WORKING_DIRECTORY, Checkout, check_out
from rollscope_core.code_snapshot.selection import create_snapshot
from rollscope_core.code_snapshot.snapshot import CodeSnapshot, load_snapshot

__all__ = [
    "WORKING_DIRECTORY",
    "Checkout",
    "CodeSnapshot",
    "check_out",
    "create_snapshot",
    "load_snapshot",
]
