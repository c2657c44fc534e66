"""Host names, as clients and servers both need them."""

import ipaddress

LOOPBACK = "127.0.0.1"


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is a loopback address. None means all interfaces."""
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return str(host).lower() == "localhost"


def format_url_host(host: str) -> str:
    """Return `host` as written in a URL, with brackets around an IPv6 address."""
    return f"[{host}]" if ":" in host else host
