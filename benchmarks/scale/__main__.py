"""Measure the store and the workbench on generated runs of 15 and 150 million tokens."""

import argparse
import contextlib
import logging
import tempfile
from pathlib import Path

from benchmarks.scale import baseline, live_runs, page_load, server
from benchmarks.scale.stores import SyntheticStores

PARTS = {
    "pages": page_load.measure_pages,
    "worst": baseline.measure_top_tokens,
    "diagnosis": page_load.measure_diagnosis,
    "live": live_runs.measure_live_page,
    "writing": live_runs.measure_writing,
    "metrics": page_load.measure_metric_pages,
    "runs": page_load.measure_run_list,
    "memory": server.measure_memory,
    "scrolling": server.measure_scrolling,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the stores here, or use those that it has"
    )
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # Streamlit warns of every call made outside a server.
    with contextlib.ExitStack() as stack:
        root = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in options.only:
            print(f"\n## {name}\n", flush=True)
            PARTS[name](SyntheticStores(root.absolute()))


if __name__ == "__main__":
    main()
