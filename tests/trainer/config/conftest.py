import re
import shlex
from pathlib import Path

import pytest

from rollscope import InputError
from trainer.config import flatten_config, resolve_config


class ConfigFileHelper:
    """Resolves one config text, with arguments typed as in a shell."""

    def __init__(self, path, text):
        path.write_text(text, encoding="utf-8")
        self.path = path

    def resolve_with(self, arguments=""):
        return resolve_config(str(self.path), shlex.split(arguments))

    def assert_settings(self, arguments, expected):
        values = flatten_config(self.resolve_with(arguments).config.to_dict())
        assert {key: values[key] for key in expected} == expected

    def get_notes(self, kind, arguments=""):
        return "\n".join(n.text for n in self.resolve_with(arguments).notes if n.kind == kind)

    def assert_rejected(self, arguments, cause):
        with pytest.raises(InputError, match=re.escape(cause)):
            self.resolve_with(arguments)


@pytest.fixture
def config_file(tmp_path):
    return lambda text, name="config.yaml": ConfigFileHelper(tmp_path / name, text)


@pytest.fixture
def shared_configs():
    directory = Path(__file__).parents[4] / "shared" / "configs"
    if not directory.is_dir():
        pytest.skip("the upstream configs in ../shared are not beside this checkout")
    return directory
