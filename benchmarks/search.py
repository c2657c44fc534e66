"""Whether the search agent learns, and whether it uses the retrieved passages.

`recipes` trains each recipe, then forks its warmed-up model with shuffled passages. `hotpotqa`
forks one warmed-up model under each of RAGEN's three filters. Finished runs are reused.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.tables import print_header, print_row
from diagnosis import diagnose
from rollscope import run_directory
from store import Run

FILTERS = {
    "none": "filter.strategy=top_p filter.value=1.0 batch.minibatch_size=64",
    "top-k 0.25": "filter.strategy=top_k filter.value=0.25 batch.minibatch_size=32",
    "top-p 0.9": "filter.strategy=top_p filter.value=0.9 batch.minibatch_size=64",
}
HOTPOTQA = (
    "steps=4 batch.groups=16 batch.group_size=8 sampling.max_new_tokens=40 warmup.steps=100 "
    "search.hasty_demonstrations=0 search.max_passage_chars=200 loss.entropy_coef=0.001 kl.coef=0 "
    "kl.reference=false"
)


def train_or_load(out: Path, *arguments: str | Path) -> Run:
    if not (run_directory.is_run(out) and Run(out).info().status == "finished"):
        command = [sys.executable, "-m", "trainer.run", *map(str, arguments), "--out", str(out)]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return Run(out)


def format_change(run: Run, name: str) -> str:
    series = run.signals()[name]
    return f"{series.iloc[0]:.2f} to {series.iloc[-1]:.2f}"


def compare_recipes(options: argparse.Namespace) -> None:
    print_header("Recipe", "Seed", "Exact match", "Recall", "Exact match, shuffled", "Findings")
    for seed in options.seeds:
        for recipe in ("search-grpo", "search-ppo"):
            out = options.folder / f"{recipe}-{seed}"
            run = train_or_load(out, recipe, f"seed={seed}", *options.set)
            shuffled_path = out.with_name(f"{out.name}-shuffled")
            control = train_or_load(
                shuffled_path, "--fork", out, "--step=0", "search.passages=shuffled"
            )
            findings = [f.rule for f in diagnose(run).findings if f.severity != "info"]
            gains = (
                format_change(run, "eval_exact_match"),
                format_change(run, "eval_passage_recall"),
            )
            control_cells = (
                format_change(control, "eval_exact_match"),
                ", ".join(findings) or "none",
            )
            print_row(f"`{recipe}`", seed, *gains, *control_cells)


def compare_filters(options: argparse.Namespace) -> None:
    print_header(
        "Filter", "Rollouts trained", "Recall", "Validation recall", "Validation exact match"
    )
    sources = (f"data.path={options.questions}", f"retrieval.index={options.index}")
    start: list[str | Path] = ["search-ppo", *sources, *HOTPOTQA.split(), *options.set]
    for number, (name, settings) in enumerate(FILTERS.items()):
        run = train_or_load(options.folder / f"hotpotqa-{number}", *start, *settings.split())
        start = start if number else ["--fork", run.path, "--step=0"]
        counts = run.query("SELECT sum(kept::INT) AS n FROM rollouts GROUP BY step ORDER BY step")
        trained = ", ".join(str(int(n)) for n in counts["n"])
        validation_cells = (
            format_change(run, "eval_passage_recall"),
            format_change(run, "eval_exact_match"),
        )
        print_row(name, trained, f"{run.signals()['passage_recall'].mean():.2f}", *validation_cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    studies = parser.add_subparsers(required=True)
    first, second = map(studies.add_parser, ("recipes", "hotpotqa"))
    first.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    second.add_argument("questions", help="a file of HotpotQA's questions")
    second.add_argument("index", help="its passages, from rollscope index")
    for study, subparser in ((compare_recipes, first), (compare_filters, second)):
        subparser.add_argument("--folder", type=Path, default=Path("runs/search-benchmark"))
        subparser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
        subparser.set_defaults(study=study)
    options = parser.parse_args()
    options.study(options)


if __name__ == "__main__":
    main()
