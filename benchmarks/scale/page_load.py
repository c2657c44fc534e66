"""Page and diagnosis latency, by store size, step count and run count."""

from pathlib import Path

from benchmarks import tables
from benchmarks.page_driver import clear_caches, isolate_app
from benchmarks.scale.stores import SyntheticStores
from benchmarks.scale.timers import ROUNDS, compute_medians, measure_seconds, open_page
from diagnosis import diagnose
from store import Run
from workbench.ui import data

_VIEWS = ("A run, by its link", "A run, from the list", "A step", "A rollout", "The diagnosis page")


def measure_pages(stores: SyntheticStores) -> None:
    runs = stores.get_small(), stores.get_large()
    _time_investigation(runs[0])  # Loads the pages' modules.
    rounds = [[_time_investigation(run) for run in runs] for _ in range(ROUNDS)]
    small, large = (compute_medians(side) for side in zip(*rounds, strict=True))
    tables.print_header("Opening", "Small, s", "Large, s", "Ratio")
    for view, first, second in zip(_VIEWS, small, large, strict=True):
        tables.print_row(view, f"{first:.2f}", f"{second:.2f}", f"{second / first:.2f}")


def _time_investigation(run: Path) -> list[float]:
    """Time the overview, a step, a rollout on its last page, and the diagnosis."""
    step = Run(run).info().last_step // 2
    (last,) = Run(run).rows("SELECT max(rollout_id) AS id FROM rollouts WHERE step = ?", [step])
    with isolate_app(run):
        by_link = open_page("overview", run=run.name)
    with isolate_app(run):
        open_page("runs")
        return [
            by_link,
            open_page("overview", run=run.name),
            open_page("trajectories", run=run.name, step=step),
            open_page("trajectories", run=run.name, step=step, rollout=last["id"]),
            open_page("diagnosis", run=run.name),
        ]


def measure_diagnosis(stores: SyntheticStores) -> None:
    runs = stores.get_small(), stores.get_large(), stores.get_metrics_only()
    problems_by_run = [diagnose(Run(run)).problems for run in runs]
    rounds = [
        [measure_seconds(lambda r=run: diagnose(Run(r))) for run in runs] for _ in range(ROUNDS)
    ]
    elapsed = compute_medians(rounds)
    tables.print_header(
        "Full diagnosis", "Steps", "Seconds", "Against the small store", "Root finding"
    )
    for run, time, problems in zip(runs, elapsed, problems_by_run, strict=True):
        first = f"{problems[0].rule} from step {problems[0].onset_step}" if problems else "none"
        steps = f"{Run(run).info().last_step:,}"
        tables.print_row(run.name, steps, f"{time:.2f}", f"{time / elapsed[0]:.2f}", first)


def measure_metric_pages(stores: SyntheticStores) -> None:
    run = stores.get_metrics_only()
    tables.print_header(f"{stores.metric_steps:,} steps", "First visit, s", "Next visit, s")
    for page in ("overview", "diagnosis"):
        rounds = []
        for _ in range(ROUNDS):
            with isolate_app(run):
                rounds.append([open_page(page, run=run.name) for _ in range(2)])
        tables.print_row(page, *(f"{time:.2f}" for time in compute_medians(rounds)))


def measure_run_list(stores: SyntheticStores) -> None:
    with isolate_app(stores.get_long_rollout()):
        open_page("runs")
    team = stores.get_run_collection()
    tables.print_header(
        f"{stores.runs} runs", "Describing all, s", "And diagnosing a page of 50, s"
    )

    def open_list(title: str) -> None:
        listing_seconds = measure_seconds(data.list_entries)
        tables.print_row(
            title, f"{listing_seconds:.2f}", f"{listing_seconds + open_page('runs'):.2f}"
        )

    with isolate_app(team):
        open_list("The first time ever")
        clear_caches()
        open_list("After a restart of the app")
        open_list("Again")
