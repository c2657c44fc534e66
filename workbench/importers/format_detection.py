"""Detection of a file's format from its content."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path

import yaml
from omegaconf._utils import get_yaml_loader

from rollscope import InputError
from rollscope_core.readers import csv_rows, tables
from rollscope_core.readers.text import UNICODE_ENCODINGS, read_head, read_text
from workbench.importers import event_files, json_files, rows, samples, wandb_runs
from workbench.importers.console import ConsoleReader
from workbench.importers.dump_columns import is_text_column
from workbench.importers.items import (
    ConfigItem,
    ImportedFile,
    ImportOptions,
    Item,
    ItemReader,
    as_config,
)
from workbench.importers.number_parsing import is_container_record, parse_json

_CONFIG_BYTES = 2**20
_JSON_SAMPLE_LINE_COUNT = 20


_Yaml = get_yaml_loader()  # It reads `1e-6` as a number, as the trainer's Hydra did.
_Yaml.yaml_constructors = yaml.SafeLoader.yaml_constructors
_Yaml.add_multi_constructor("", lambda loader, tag, node: None)  # A Python object is null.


class _YamlConfigReader:
    continues = False

    def __init__(self, input_file: ImportedFile) -> None:
        self._path = input_file.path

    def read(self) -> Iterator[Item]:
        yield _read_yaml(self._path)


def open_reader(input_file: ImportedFile) -> ItemReader | None:
    """Return the reader for `input_file`, or None while a growing file is too short to identify."""
    path = input_file.path
    if not path.exists():
        if not (run := _match_wandb_path(path)):
            hint = ", or write wandb:ENTITY/PROJECT/RUN" if _could_be_run(path) else ""
            raise InputError(f"{path} does not exist. Check the path{hint}.")
        input_file.format = "wandb-api"
        return wandb_runs.WandbServerReader(input_file, run)
    head_bytes = read_head(path)
    if tables.is_parquet(head_bytes):
        input_file.format = "parquet"
        return rows.TableReader(input_file, tables.read_parquet_rows(input_file))
    if head_bytes.startswith(wandb_runs.MAGIC):
        input_file.format = "wandb"
        return wandb_runs.WandbFileReader(input_file)
    if event_files.is_event_file(head_bytes):
        input_file.format = "tensorboard"
        return event_files.EventFileReader(input_file)
    return _open_text_reader(
        input_file, input_file.create_decoder(UNICODE_ENCODINGS).decode(head_bytes).lstrip("\ufeff")
    )


def holds_scored_rollouts(path: Path) -> bool:
    """Return whether the first record of the table `path` is a scored rollout.

    False if it is unreadable.
    """
    try:
        return _is_first_record_scored(path, path.stat().st_ino)
    except (OSError, InputError, StopIteration):
        return False


@lru_cache(maxsize=2**14)
def _is_first_record_scored(path: Path, inode: int) -> bool:
    """Return whether the first record is a scored rollout. Cached, since every poll calls it."""
    reader = open_reader(ImportedFile(path, options=ImportOptions()))
    row = next(iter(reader.rows if isinstance(reader, rows.TableReader) else ()))
    return samples.is_scored_rollout(row.fields, path)


def _open_text_reader(input_file: ImportedFile, text: str) -> ItemReader | None:
    path = input_file.path
    suffix = tables.get_format_suffix(path)
    has_complete_line = "\n" in text or "\r" in text or (suffix == ".json" and len(text) > 2)
    if input_file.growing and not has_complete_line:
        return None
    if suffix in (".yaml", ".yml"):
        input_file.format = "config"
        return _YamlConfigReader(input_file)
    if kind := _detect_json_format(text, suffix):
        input_file.format = kind
        if kind == "json":
            return json_files.JsonDocumentReader(input_file)
        return rows.TableReader(input_file, json_files.JsonLines(input_file), grows=True)

    def is_known(name: str) -> bool:
        return rows.is_step_name(name) or input_file.options.mappings.is_known(name)

    header = csv_rows.find_header(text.replace("\0", ""), is_known)
    is_likely_csv = (
        header and header.known_count and header.precedes_numbers and len(header.names) > 1
    )
    is_likely_csv = is_likely_csv and header and not _is_copied_table(header, text)
    if header and (suffix in (".csv", ".tsv") or is_likely_csv):
        input_file.format = "csv"  # Unlike a log, a spreadsheet's file may be in a code page.
        header = (
            csv_rows.find_header(input_file.create_decoder().decode(read_head(path)), is_known)
            or header
        )
        table = csv_rows.CsvRows(input_file, header, is_text_column)
        return rows.TableReader(input_file, table, cells=True, grows=True)
    input_file.format = "console"
    return ConsoleReader(input_file)


def _match_wandb_path(path: Path) -> re.Match[str] | None:
    """Match `path` as a W&B run.

    A bare path needs an existing login, so that a typo prompts for none.
    """
    has_scheme = str(path).startswith(("wandb:", "http"))
    is_bare_run_path = _could_be_run(path) and wandb_runs.is_logged_in()
    return (
        wandb_runs.RUN_PATH.fullmatch(path.as_posix()) if has_scheme or is_bare_run_path else None
    )


def _is_copied_table(header: csv_rows.CsvHeader, text: str) -> bool:
    """Return whether `text` is a table copied from a page: Markdown, or mixed with other output."""
    lines = filter(str.strip, text.splitlines()[:-1])
    has_non_table_lines = header.delimiter == "\t" and not all("\t" in line for line in lines)
    return (has_non_table_lines or header.delimiter == "|") and rows.is_step_name(header.names[0])


def _could_be_run(path: Path) -> bool:
    return len(path.parts) in (3, 4) and not path.suffix and not Path(path.parts[0]).exists()


def _detect_json_format(text: str, suffix: str) -> str | None:
    sample_lines = list(
        islice(filter(None, map(str.strip, re.split("[\r\n]", text))), _JSON_SAMPLE_LINE_COUNT)
    )
    records = [r for line in sample_lines if isinstance(r := parse_json(line.rstrip(",")), dict)]
    if records and is_container_record(records[0]):
        return None
    # An array with a record to a line, or an indented document, begins with a bare bracket.
    starts_with_json = re.match(r'\s*(\[\s*[{\]]|\{\s*")', text) is not None
    is_document = starts_with_json and not isinstance(parse_json(sample_lines[0].rstrip(",")), dict)
    is_single_line_document = len(sample_lines) == 1 and (
        suffix == ".json" or '"log_history"' in sample_lines[0]
    )
    if suffix == ".ipynb" or re.match(r'\s*\[\s*\{\s*"stream_name"', text):
        return "json"
    if (
        suffix in (".jsonl", ".ndjson")
        and records
        and not (is_document and len(sample_lines[0]) < 3)
    ):
        return "jsonl"
    if starts_with_json and (
        is_single_line_document
        or (
            is_document
            and (suffix == ".json" or len(sample_lines[0]) < 3 or len(sample_lines) == 1)
        )
    ):
        return "json"
    if records and 2 * len(records) > len(sample_lines) - 1:
        return "jsonl"
    return "json" if suffix == ".json" and sample_lines and "{'" not in text else None


def _read_yaml(path: Path) -> ConfigItem:
    try:
        tree = yaml.load(read_text(path, limit_bytes=_CONFIG_BYTES), _Yaml)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML ({str(error)[:200]}). Leave it out.") from error
    return as_config(tree if isinstance(tree, dict) else {})
