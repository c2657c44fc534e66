"""The process in which math-verify runs. It reads JSON pairs, and prints true, false or null.

SymPy's time and memory have no bound on a model's answer, so this process limits both.
"""

import cmath
import contextlib
import json
import logging
import resource
import signal
import sys
from typing import Any, cast

import math_verify
import psutil
import sympy

_CPU_SECONDS = 1.0
"""Per comparison. CPU time, unlike wall time, does not depend on the machine's load."""
_EXTRA_MEMORY_BYTES = 2**29


class CpuLimitExceeded(BaseException):
    """Not an `Exception`, which math-verify would catch."""


def compare_expressions(reference: str, answer: str) -> bool:
    config = [math_verify.LatexExtractionConfig()]
    expected, actual = (
        math_verify.parse(f"${text}$", config, parsing_timeout=0) for text in (reference, answer)
    )
    if not math_verify.verify(expected, actual, timeout_seconds=None):
        return False
    # math-verify's tolerance is absolute, so any two very small numbers pass it.
    values = expected[0], actual[0]
    if all(isinstance(value, sympy.Expr) and value.is_number for value in values):
        with contextlib.suppress(TypeError):
            first, second = (complex(cast(Any, value).doit()) for value in values)
            return cmath.isclose(first, second, rel_tol=1e-4) or 0 in (first, second)
    return True


def raise_cpu_limit(*_: object) -> None:
    raise CpuLimitExceeded


def main() -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its timeouts are off.
    compare_expressions(r"\frac{x+1}{\sqrt{2}}", r"(1+x)^2=y")  # The first call loads the parser.
    with contextlib.suppress(ValueError, OSError):  # macOS does not support this limit.
        limit = psutil.Process().memory_info().vms + _EXTRA_MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    signal.signal(signal.SIGPROF, raise_cpu_limit)
    print("ready", flush=True)
    for line in sys.stdin:
        try:
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS, _CPU_SECONDS / 10)
            result = compare_expressions(*json.loads(line))
            signal.setitimer(signal.ITIMER_PROF, 0)
        except (CpuLimitExceeded, MemoryError):
            signal.setitimer(signal.ITIMER_PROF, 0)
            result = None
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
