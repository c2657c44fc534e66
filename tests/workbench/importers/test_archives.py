import shutil
import tarfile
from pathlib import Path

import pytest

from rollscope import InputError
from tests.workbench import stores
from tests.workbench.importers import logs
from workbench.cli.import_command import open_run_or_log
from workbench.importers import archives


def pack_directory(directory, kind="gztar"):
    return Path(shutil.make_archive(str(directory), kind, directory.parent, directory.name))


def test_archived_run_opens_and_imports(tmp_path, imported):
    stores.write_scripted_run(tmp_path / "run", range(1, 4))
    archive = pack_directory(tmp_path / "run")

    with open_run_or_log([archive]) as run:
        assert (run.info().source, run.info().last_step) == ("rollscope", 3)
    assert imported([archive]).curve("reward") == {1: 0.1, 2: 0.2, 3: 0.3}


def test_path_that_error_suggests_is_accepted(tmp_path, imported):
    for name in "ab":
        stores.write_scripted_run(tmp_path / "runs" / name, [1])
    archive = pack_directory(tmp_path / "runs", "zip")
    with pytest.raises(InputError, match="such as") as error:
        imported([archive])
    suggested_path = str(error.value).partition("such as ")[2].split()[0].rstrip(".,")

    assert imported([Path(suggested_path)]).curve("reward") == {1: 0.1}


def test_one_log_of_an_archive_can_be_named(tmp_path, imported):
    (tmp_path / "logs").mkdir()
    for count in (2, 3):
        (tmp_path / "logs" / f"{count}.log").write_text(logs.make_verl_log(range(1, count + 1)))

    assert imported([pack_directory(tmp_path / "logs") / "logs/3.log"]).info().last_step == 3


def test_archive_over_limit_is_rejected_before_extraction(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_FILES", 3)
    with tarfile.open(tmp_path / "many.tar", "w") as archive:
        for index in range(4):
            archive.addfile(tarfile.TarInfo(f"{index}.log"))

    with pytest.raises(InputError, match="3 files"):
        archives.extract_archive(tmp_path / "many.tar", tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []
