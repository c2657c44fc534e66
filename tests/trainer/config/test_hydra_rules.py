"""Composition and references, checked against Hydra and OmegaConf themselves."""

import json
import sys

import hydra
import pytest
from omegaconf import OmegaConf

from rollscope import InputError
from trainer.config.composition import compose_config
from trainer.config.interpolation import InterpolationResolver

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:hydra")

PARTS = {
    "base": "defaults: [{db: small}]\nx: 1\nlist: [1, 2]\nmap: {a: 1, b: 1}",
    "db/small": "defaults: [common, {/pool@pool: lazy}, _self_]\nsize: 1",
    "db/large": "size: 9",
    "db/common": "size: 0\nhost: here",
    "pool/lazy": "workers: 2",
    "trial/fast": "# @package _global_\nx: 3",
}


def write_files(directory, files):
    for name, text in files.items():
        path = directory / f"{name}.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def compose_with_hydra(directory, name):
    with hydra.initialize_config_dir(str(directory), version_base=None):
        return hydra.compose(name)


@pytest.mark.parametrize(
    "defaults",
    [
        "[base]",
        "[_self_, base]",
        "[base, {override db: large}]",
        "[base, _self_, {trial: fast}]",
        "[{db@a.b: small}, {optional pool: absent}, {trial: null}]",
        "[db/large, pool/lazy@_here_]",
        "[{db: [common, large]}]",
    ],
)
def test_composition_matches_hydra(tmp_path, defaults):
    write_files(tmp_path, PARTS | {"main": f"defaults: {defaults}\nx: 2\nlist: [3]\nmap: {{b: 2}}"})
    expected = OmegaConf.to_container(compose_with_hydra(tmp_path, "main"))
    assert compose_config(tmp_path / "main.yaml")[0] == expected


def test_ragen_composes_and_resolves_as_in_hydra(shared_configs):
    hydra_config = compose_with_hydra(shared_configs / "ragen", "_9_search")
    references = InterpolationResolver(compose_config(shared_configs / "ragen/_9_search.yaml")[0])
    expected = OmegaConf.to_container(hydra_config, resolve=True)
    actual = {key: references.resolve_key(key) for key in expected}
    assert actual == json.loads(json.dumps(expected))  # Our keys are always text.


@pytest.mark.parametrize(
    "text",
    [
        "${a.n}",
        "${a}",
        "x${a.n}y${..name}",
        "${.sibling}",
        "${a.items[1]}",
        "${alias.n}",
        "${${name}.n}",
        "${oc.select:a.n,7}",
        "${oc.select:a.absent,false}",
        "${oc.select:a.absent,${a.n}}",
        "\\${a.n}",
    ],
)
def test_references_match_omegaconf(text):
    tree = {"a": {"n": 1, "items": [5, 6]}, "name": "a", "alias": "${a}"}
    tree["at"] = {"sibling": 2.5, "value": text}
    expected = OmegaConf.to_container(OmegaConf.create(tree), resolve=True)["at"]["value"]
    assert InterpolationResolver(tree).resolve_key("at.value") == expected


def test_search_path_is_read_but_not_imported(tmp_path, monkeypatch):
    write_files(
        tmp_path,
        {"far/base": "x: 1", "near/main": "defaults: [base]\nhydra.searchpath: [pkg://far]"},
    )
    (tmp_path / "far/__init__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    assert compose_config(tmp_path / "near/main.yaml")[0]["x"] == 1
    assert "far" not in sys.modules


@pytest.mark.parametrize(
    ("other", "cause"), [("defaults: [main]", "circular"), ("defaults: [gone]", "gone.yaml")]
)
def test_invalid_defaults_list_is_rejected(tmp_path, other, cause):
    write_files(tmp_path, {"main": "defaults: [other]", "other": other})
    with pytest.raises(InputError, match=cause):
        compose_config(tmp_path / "main.yaml")


@pytest.mark.parametrize("entry", ["'${oc.env:PICK}'", "{db: '${oc.env:PICK}'}"])
def test_defaults_list_cannot_read_environment(tmp_path, monkeypatch, entry):
    monkeypatch.setenv("PICK", "large")
    write_files(tmp_path, PARTS | {"main": f"defaults: [{entry}]", "large": "size: 9"})
    with pytest.raises(InputError, match="in place of a name"):
        compose_config(tmp_path / "main.yaml")


def test_hydra_settings_are_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    text = "defaults: [db/large, {override hydra/launcher: slurm}]\nhydra.job.env_copy: [TOKEN]"
    write_files(tmp_path, PARTS | {"main": text})
    expected = {"db": {"size": 9}, "hydra": {"job": {"env_copy": ["TOKEN"]}}}
    assert compose_config(tmp_path / "main.yaml")[0] == expected
