"""Starting the Streamlit server, and printing its authenticated URL."""

import contextlib
import html
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import webbrowser
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import urlencode

from rollscope import InputError
from trainer.web.addresses import LOOPBACK, format_url_host, is_loopback

APP = Path(__file__).parents[1] / "app.py"
DEFAULT_PORT = 8501
TOKEN_VARIABLE = "ROLLSCOPE_UI_TOKEN"
_MIN_TOKEN_LENGTH = 16


def get_token_error() -> str | None:
    if 0 < len(os.environ.get(TOKEN_VARIABLE, "")) < _MIN_TOKEN_LENGTH:
        return (
            f"{TOKEN_VARIABLE} is short enough to guess. Set it to {_MIN_TOKEN_LENGTH} characters "
            "or more, such as the output of: openssl rand -hex 16"
        )
    return None


def find_free_port(address: str, first_port: int) -> int:
    """Return the first free port at or after `first_port`."""
    problem = None
    for port in range(first_port, min(first_port + 100, 65_536)):
        try:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with socket.create_server((address, port), family=family):
                return port
        except OSError as error:
            problem = error
    raise InputError(
        f"Cannot listen on {address} from port {first_port} on ({problem}). "
        "Choose another --port or --address."
    )


def serve_workbench(
    directories: Sequence[Path],
    port: int = DEFAULT_PORT,
    address: str = LOOPBACK,
    view: str = "",
    browser: bool = True,
) -> int:
    """Serve until interrupted, and return the exit status. `view` is the page to open."""
    if problem := get_token_error():
        raise InputError(problem)
    port = find_free_port(address, port)
    options = [f"--server.port={port}", f"--server.address={address}", "--server.headless=true"]
    if address != LOOPBACK:
        options.append(f"--server.allowedHosts={address if is_loopback(address) else '*'}")
    command = [sys.executable, "-P", "-m", "streamlit", "run", str(APP), *options]
    paths = [str(path.expanduser().absolute()) for path in directories]
    token = get_or_create_token()
    server = subprocess.Popen(
        [*command, "--", *paths],
        env=os.environ | {TOKEN_VARIABLE: token},  # Other users can read a command line.
        stdout=subprocess.DEVNULL,  # Streamlit fails to stop if this is a closed pipe.
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if not _wait_until_listening(server, _get_client_host(address), port):
            return server.wait()
        with announce_url(build_root_url(address, port) + view, token, browser):
            return server.wait()
    except KeyboardInterrupt:
        return 0
    finally:
        server.terminate()
        try:
            server.wait(10)
        except subprocess.TimeoutExpired:
            server.kill()


def get_or_create_token() -> str:
    return os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(24)


def _get_client_host(address: str | None) -> str:
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(address or "", address or LOOPBACK)


def build_root_url(address: str | None, port: int) -> str:
    return f"http://{format_url_host(_get_client_host(address))}:{port}/"


@contextlib.contextmanager
def announce_url(url: str, token: str, browser: bool) -> Iterator[None]:
    """Print the authenticated URL and open it.

    A user-defined token is long-lived, so it is not printed.
    """
    link = f"{url}{'&' if '?' in url else '?'}{urlencode({'token': token})}"
    if os.environ.get(TOKEN_VARIABLE):
        print(f"Rollscope is at {url}\nIt asks for the token in {TOKEN_VARIABLE}.", flush=True)
    else:
        print(f"Rollscope is at {link}\nKeep this link private: it can run code.", flush=True)
    with tempfile.TemporaryDirectory(prefix="rollscope-") as private_directory:
        if browser:
            _open_browser(link, Path(private_directory, "open.html"))
        yield


def _wait_until_listening(server: subprocess.Popen[bytes], host: str, port: int) -> bool:
    while server.poll() is None:
        try:
            socket.create_connection((host, port), timeout=1).close()
            return True
        except OSError:
            time.sleep(0.1)
    return False


def _open_browser(link: str, redirect: Path) -> None:
    """Open `link` through the private file `redirect`, since other users can read the browser's
    argv.
    """
    redirect.write_text(f'<meta http-equiv="refresh" content="0; url={html.escape(link)}">')
    # Without a display, webbrowser would take over the terminal with a text browser.
    desktop_variables = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER", "WSL_DISTRO_NAME")
    if sys.platform != "linux" or any(os.environ.get(name) for name in desktop_variables):
        threading.Thread(target=webbrowser.open, args=(redirect.as_uri(),), daemon=True).start()
