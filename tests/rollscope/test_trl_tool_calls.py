"""The classification of the errors of tools that TRL calls."""

import subprocess

import pytest

from rollscope.trl.tool_calls import ToolCallLog

pytestmark = pytest.mark.slow  # Importing `rollscope.trl` loads torch.


@pytest.mark.parametrize(
    ("error", "arguments", "expected_kind"),
    [
        (TimeoutError(), {}, "timeout"),
        (subprocess.TimeoutExpired("sandbox", 5), {}, "timeout"),
        (RuntimeError("deadline exceeded"), {}, "timeout"),
        (TypeError("helper() missing 1 required argument"), {}, "tool_error"),
        (ValueError("unknown function in the query"), {}, "tool_error"),
        (RuntimeError(), {"timeout": 5}, "malformed_call"),
    ],
)
def test_error_kind(error, arguments, expected_kind):
    def search():
        raise error

    log = ToolCallLog()
    with pytest.raises(TypeError if arguments else type(error)):
        log.wrap_tools({"search": search})["search"](**arguments)

    assert [call.error_kind for call in log.calls] == [expected_kind]
