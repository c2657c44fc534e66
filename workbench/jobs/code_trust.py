"""The trust check for resuming a sweep or experiment, which may be another user's."""

from pathlib import Path

from rollscope import InputError, run_directory
from rollscope_core.trust import require_trust
from store import Run
from trainer.config import build_config, parse_overrides, resolve_config
from workbench.jobs import job_set
from workbench.jobs.secret_settings import list_redacted_keys
from workbench.recording import fork_launcher

_OPTIONS_WITH_VALUE = ("--fork", "--step")


def list_job_set_code(path: Path, jobs: list[str]) -> list[str]:
    """Return the code that `jobs` would run.

    An unreadable config is listed too, never assumed safe.
    """
    manifest = job_set.read_job_set(path)
    code_names = _describe_slurm_options(manifest)
    if manifest.is_recorded:
        return code_names + _list_recorded_code(manifest)
    distinct_arguments = {
        ("--fork", str(path / job.name))
        if run_directory.is_run(path / job.name)
        else tuple(argument for argument in job.arguments if _may_name_code(argument))
        for job in manifest.jobs
        if job.name in jobs
    }
    for arguments in sorted(distinct_arguments):
        try:
            code_names += _list_command_code(list(arguments), Path(manifest.directory))
        except (InputError, IndexError):
            code_names.append("whatever code its unreadable configs name")
    return list(dict.fromkeys(code_names))


def confirm_job_set(path: Path, jobs: list[str], trusted: bool) -> bool:
    """Raise unless the user agrees to run the jobs' code. Return whether they name any."""
    manifest, code_names = job_set.read_job_set(path), list_job_set_code(path, jobs)
    signed_code = (
        [*manifest.code, *_describe_slurm_options(manifest)] if manifest.is_signed_by_user() else []
    )
    require_trust(
        [name for name in code_names if name not in signed_code], "sweep or experiment", trusted
    )
    return bool(code_names)


def _list_recorded_code(manifest: job_set.JobSet) -> list[str]:
    """List the parents' untrusted commands. A resumed job checks its own stored command itself."""
    parents = dict.fromkeys(Path(manifest.directory, job.arguments[1]) for job in manifest.jobs)
    code_names = [
        code for parent in parents for code in fork_launcher.list_untrusted_code(Run(parent))
    ]
    argv = {w: None for job in manifest.jobs for w in job.arguments[2:] if "=" in w}
    code_overrides = (
        () if manifest.is_signed_by_user() else filter(fork_launcher.may_name_code, argv)
    )
    return [*code_names, *code_overrides]


def _describe_slurm_options(manifest: job_set.JobSet) -> list[str]:
    return [f"the Slurm options {manifest.resources.slurm}"] if manifest.resources.slurm else []


def _may_name_code(argument: str) -> bool:
    return not (argument.startswith("seed=") or list_redacted_keys([argument]))


def _list_command_code(argv: list[str], directory: Path) -> list[str]:
    argv, options = [argument for argument in argv if not argument.startswith("--processes=")], {}
    while argv and argv[0] in _OPTIONS_WITH_VALUE:
        options[argv[0]], argv = argv[1], argv[2:]
    if "--fork" in options:
        stored_config = Run(directory / options["--fork"]).info().config
        return build_config(stored_config, parse_overrides(argv)).named_code
    source = directory / argv[0]
    return resolve_config(str(source) if source.is_file() else argv[0], argv[1:]).config.named_code
