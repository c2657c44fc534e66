import subprocess
import sys
import time

import pytest

from rollscope import InputError
from rollscope.secrets import REDACTED, redact_text
from rollscope_core.code_snapshot import check_out, create_snapshot, load_snapshot
from rollscope_core.code_snapshot.redaction import redact_source, restore_secrets

SECRET = "q7Zp3Lm9Xw2Rt8Kv"
FILES = {
    "train.py": (
        "import json, pathlib\nfrom graders.exact import SCORE\nfrom settings import JUDGE_KEY\n"
        "size = len(pathlib.Path('../data/train.bin').read_bytes())\n"
        "template = open('prompt.txt').read()\n"
        "json.dump([SCORE, JUDGE_KEY, size, template, open('.env').read()], "
        "open('results/out.json', 'w'))\n"
    ),
    "graders/__init__.py": "",
    "graders/exact.py": "SCORE = 1\n",
    "settings.py": f'JUDGE_KEY = "{SECRET}"\napi_key = JUDGE_KEY.lower()\n',
    "prompt.txt": "Solve:",
    ".env": "TOKEN=abc",
    "diary.txt": "unrelated",
    "results/README": "",
    "../data/train.bin": "\0" * 100,
}


@pytest.fixture
def project(tmp_path):
    directory = tmp_path / "home" / "project"
    for name, text in FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def save_snapshot(project, run_directory):
    snapshot = create_snapshot(project, ["python", "train.py"])
    snapshot.save_to_run(run_directory)
    time.sleep(0.02)  # File timestamps advance in ticks of up to 10 ms.
    return load_snapshot(run_directory, snapshot.id)


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_snapshot_stores_referenced_files_without_secrets_or_data(project, tmp_path):
    snapshot = save_snapshot(project, tmp_path / "run")
    expected = ["graders/__init__.py", "graders/exact.py", "prompt.txt", "settings.py", "train.py"]
    assert sorted(snapshot.contents) == [f"project/{name}" for name in expected]
    stored_content = read_all_files(tmp_path / "run")
    assert b"api_key = JUDGE_KEY.lower()" in stored_content
    for text in (SECRET, "TOKEN=abc", "diary"):
        assert text.encode() not in stored_content


def test_checkout_runs_recorded_code_and_leaves_parent_files_unchanged(project, tmp_path):
    snapshot = save_snapshot(project, tmp_path / "run")
    (project / "results/out.json").write_text("parent")
    (project / "graders/exact.py").write_text("SCORE = 2\n")
    (project / "settings.py").write_text(f'# Edited.\nJUDGE_KEY = "{SECRET}"\n')
    (project / "prompt.txt").unlink()
    assert len(snapshot.list_modified_files()) == 3
    with check_out(snapshot, tmp_path / "fork") as checkout:
        script = checkout.map_paths(str(project / "train.py"))
        subprocess.run([sys.executable, script], cwd=checkout.directory, check=True)
    assert checkout.warnings == []
    assert (project / "results/out.json").read_text() == "parent"
    (output,) = [path for path in (tmp_path / "fork").rglob("*") if not path.is_dir()]
    assert output.read_text() == f'[1, "{SECRET}", 100, "Solve:", "TOKEN=abc"]'


def test_modified_data_file_is_reported(project, tmp_path):
    snapshot = save_snapshot(project, tmp_path / "run")
    (project / "../data/train.bin").write_bytes(b"\0")
    with check_out(snapshot, tmp_path / "fork") as checkout:
        assert checkout.modified_inputs == ["data/train.bin"]


def test_removed_secret_line_is_an_error(project, tmp_path):
    snapshot = save_snapshot(project, tmp_path / "run")
    (project / "settings.py").write_text("")
    with (
        pytest.raises(InputError, match=r"Line 1 of .*settings\.py held a secret"),
        check_out(snapshot, tmp_path / "fork"),
    ):
        pass


def test_modified_snapshot_is_refused(project, tmp_path):
    snapshot = save_snapshot(project, tmp_path / "run")
    next((tmp_path / "run").rglob("exact.py")).write_text("SCORE = 3\n")
    with pytest.raises(InputError, match="has been modified"):
        load_snapshot(tmp_path / "run", snapshot.id)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("a.py", f'os.environ["OPENAI_API_KEY"] = "{SECRET}"'),
        ("a.py", f'key = os.getenv("JUDGE_TOKEN", "{SECRET}")'),
        ("a.py", f'client = Client(url="https://me:{SECRET}@host/v1")'),
        ("a.py", f"# api_key={SECRET}"),
        ("a.py", f'API_KEYS = [\n    "{SECRET}",\n]'),
        ("a.py", f'JUDGE_SECRET = (\n    "{SECRET}-x"\n)'),
        ("a.py", f'auth = ("me", "{SECRET}")'),
        ("a.yaml", f"  openai_key: {SECRET}"),
        ("a.sh", f"export WANDB_API_KEY={SECRET}"),
        ("a.json", f'{{"model": "m", "api_key": "{SECRET}"}}'),
    ],
)
def test_secret_is_redacted_and_restored(name, line, tmp_path):
    (tmp_path / name).write_text(line)
    snapshot = create_snapshot(tmp_path, [name])
    assert SECRET.encode() not in snapshot.contents[name]
    with check_out(snapshot, tmp_path / "fork") as checkout:
        assert (checkout.directory / name).read_text() == line


def test_discovered_modules_and_symbolic_link_loops(tmp_path):
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/__init__.py").write_text("import pkgutil; pkgutil.iter_modules(__path__)")
    (tmp_path / "plugins/unnamed.py").touch()
    (tmp_path / "plugins/plugins").symlink_to(tmp_path)
    assert set(create_snapshot(tmp_path, ["plugins"]).contents) == {
        "plugins/__init__.py",
        "plugins/unnamed.py",
    }


def test_destination_inside_the_working_directory(project):
    snapshot = create_snapshot(project, ["train.py"])
    with check_out(snapshot, project / "runs" / "fork" / "workdir") as checkout:
        assert not (checkout.directory / "runs").exists()


def test_unreferenced_file_that_the_parent_overwrote_is_not_linked(project, tmp_path):
    (project / "dumps_rank0").mkdir()
    (project / "dumps_rank0/latest.txt").touch()
    snapshot = save_snapshot(project, tmp_path / "run")
    (project / "dumps_rank0/latest.txt").write_text("parent")
    with check_out(snapshot, tmp_path / "fork") as checkout:
        (checkout.directory / "dumps_rank0/latest.txt").write_text("fork")
    assert (project / "dumps_rank0/latest.txt").read_text() == "parent"


def test_dotenv_secrets_are_redacted_and_its_changes_reported(project, tmp_path):
    snapshot = save_snapshot(project, tmp_path / "run")
    (project / ".env").write_text("JUDGE_API_KEY=Dv81LmNo42PxRt77AAbb")
    snapshot.register_secrets()
    assert redact_text("invalid credential Dv81LmNo42PxRt77AAbb") == "invalid credential [hidden]"
    with check_out(snapshot, tmp_path / "fork") as checkout:
        assert checkout.modified_inputs == ["project/.env"]


@pytest.mark.parametrize(
    "template",
    [
        'SCRIPT = """\nexport HF_TOKEN=SECRET\n"""\n',
        "SCRIPT = f'''export API_KEY=SECRET\r\nsrun {command}\r\n'''\r\n",
        'run("""é\npassword: SECRET""", api_key=args.api_key)\n',
    ],
)
def test_secret_in_multiline_string_is_redacted_and_restored(template):
    secret = "hf_" + "aB3dE6gH9" * 4
    source = template.replace("SECRET", secret).encode()

    redacted, indices = redact_source(source, "launch.py")

    assert redacted.decode() == template.replace("SECRET", REDACTED)
    assert restore_secrets(redacted, indices, source, "launch.py") == source
