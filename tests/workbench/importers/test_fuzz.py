"""Seeded corruption of each supported format. FUZZ_CASES sets the cases per format."""

import contextlib
import json
import os
import random
import re

import pytest

from diagnosis import diagnose
from rollscope import InputError
from store import Run
from tests.workbench.importers import logs
from workbench.cli.import_command import build_import_options
from workbench.importers.format_detection import open_reader
from workbench.importers.items import ImportedFile
from workbench.importers.pipeline import import_run

CASES = int(os.environ.get("FUZZ_CASES", "60"))
STEPS = range(1, 9)
NUMBER = re.compile(rb"-?[0-9][0-9.e-]*")
JUNK = [
    *(b"nan", b"-inf", b"1e999", b"9" * 5000, b"-1", b"0", b"null", b"true", b"[]", b"{}", b"[1]"),
    *(b'"', b"'", b"{", b"[" * 3000, b"(" * 3000, b"}", b",", b";", b":", b" - ", b" " * 3000),
    *(b"\n", b"\r", b"\0", b"\xff", b"\x1b[", b"\\ud800", b"\xd9\xa3", b"\xc2\xb2", b"${lr}"),
]


_TOKENS = {"prompt": "p", "tokens": ["a", "b"], "token_ids": [1, 2], "logp_old": [-1, -2]}
SEEDS = {
    "verl.log": logs.VERL_CONFIG
    + logs.make_verl_log(STEPS, actor__kl_loss=-0.4)
    + logs.make_verl_log([3, 4]),
    "mixed.log": "".join(
        w(STEPS)
        for w in (
            logs.make_trl_log,
            logs.make_trlx_log,
            logs.make_custom_log,
            logs.make_openrlhf_log,
        )
    ),
    "areal.log": logs.make_areal_log(STEPS),
    "slime.log": "  lr ..... 1e-06\nend of arguments\n" + logs.make_slime_log(STEPS),
    "said.log": "num_prompt_in_batch=1 < prompt_bsz=16\nnum_gen_batches=9. Keep generating...\n"
    "KL divergence is starting to become negative: -9.1\naverage ratio of batch (55.0) exceeds "
    "threshold\nTraceback (most recent call last):\n  verl\nValueError: nan\n",
    "table.csv": logs.make_table(STEPS, ";").replace(".", ","),
    "state.json": json.dumps(
        {"log_history": [logs.trl_record(s) | {"step": s} for s in STEPS]}, indent=1
    ),
    "3.jsonl": logs.verl_dump(3, [0, 1, 1, 1]),
    "own.jsonl": logs.format_jsonl(
        _TOKENS | {"step": s // 2, "reward": s, "advantage": 1} for s in STEPS
    ),
    "events": logs.event_file(STEPS),
    "run.wandb": logs.wandb_file(STEPS),
}


def _corrupt_bytes(data, rng):
    if rng.random() < 0.4:  # An odd value in a file that is still well formed.
        match = rng.choice(list(NUMBER.finditer(data)))
        odd = rng.choice([b"1e999", b"-1", b"0", b"9" * 30, b"1e-320"])
        return data[: match.start()] + odd + data[match.end() :]
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        # Half the time, a whole number is replaced, which leaves the line well formed.
        if rng.random() < 0.5 and (match := NUMBER.search(data, at)):
            data = data[: match.start()] + rng.choice(JUNK) + data[match.end() :]
            continue
        other = rng.randrange(len(data) + 1)
        middle = rng.choice([rng.choice(JUNK), rng.randbytes(2), data[other : other + 80], b""])
        data = data[:at] + middle + data[at + rng.choice([0, 1, 9, 99, 9999]) :]
    return data


@pytest.mark.parametrize("name", SEEDS)
def test_damage_gives_a_run_or_a_message(tmp_path, name):
    """Every case goes through the reader, and one in twenty on to a run and its diagnosis."""
    seed_bytes = SEEDS[name] if isinstance(SEEDS[name], bytes) else SEEDS[name].encode()
    path, options, counts = tmp_path / name, build_import_options(), []

    def count_items(data):
        path.write_bytes(data)
        return len(list(open_reader(ImportedFile(path, options=options)).read()))

    clean = count_items(seed_bytes)
    for case in range(CASES):
        with contextlib.suppress(InputError):
            counts.append(count_items(_corrupt_bytes(seed_bytes, random.Random(f"{name}{case}"))))
            if case % int(os.environ.get("FUZZ_EVERY", "20")) == 0:
                import_run([path], tmp_path / str(case), options)
                json.dumps(diagnose(Run(tmp_path / str(case))).to_json(), allow_nan=False)

    least = 0.15 if name == "run.wandb" else 0.3  # Its checksums end the reading at any damage.
    assert clean >= 4 and sum(match >= clean / 2 for match in counts) >= least * CASES
    assert not list(tmp_path.glob(".importing*"))
