"""The life of a server: listen, load, answer until a signal or a failed GPU, and finish what was accepted."""

import contextlib
import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import uvicorn

from onediff_sd.errors import OneDiffError, log
from onediff_sd.serve.app import Api, Workers
from onediff_sd.serve.config import KEY_VARIABLE, Config

SIGNALS = (signal.SIGINT, signal.SIGTERM)
KEEP_ALIVE_SECONDS = 75  # longer than clients' and load balancers', so that no request meets a closing connection

Start = Callable[[Callable[[], None]], AbstractContextManager[Workers]]  # takes what to call if the GPU fails


def run(config: Config, host: str, port: int, start: Start) -> None:
    """HTTP has a thread of its own, so that /health answers while the main thread loads the model or starts Ray."""
    api_key = os.environ.pop(KEY_VARIABLE, "").strip() or None  # taken out, so that no child process gets it
    api = Api(config, api_key)
    http = uvicorn.Server(
        uvicorn.Config(
            api.app,
            log_level="warning",
            access_log=False,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=config.limits.max_seconds,
        )
    )
    gpu_failed = threading.Event()

    def stop(*_: object) -> None:
        http.force_exit = http.should_exit  # at the second signal
        http.should_exit = True

    def on_gpu_failure() -> None:
        gpu_failed.set()
        http.should_exit = True

    with _listening(host, port, api_key) as listener:
        thread = threading.Thread(target=http.run, args=([listener],), name="onediff_sd-http", daemon=True)
        thread.start()
        url = _url(listener)
        log.info("Listening on %s, %s.", url, "with an API key" if api_key else "for this machine only")
        log.info("The model's safety checker runs." if config.safety_checker else "No safety checker runs.")
        try:
            with _handling(signal.default_int_handler), start(on_gpu_failure) as workers, _handling(stop):
                api.workers = workers
                log.info("Ready: %s is served at %s/v1.", config.model_name, url)
                while thread.is_alive():
                    thread.join(1)  # on Windows a signal does not interrupt it
        finally:
            http.should_exit = True
            thread.join()
    if gpu_failed.is_set():
        raise OneDiffError("The GPU failed, so the server has stopped. Start it again.")


def _listening(host: str, port: int, api_key: str | None) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        if not (api_key or ipaddress.ip_address(address[0]).is_loopback):
            raise OneDiffError(f"Other machines can reach {host}, so it needs an API key: set {KEY_VARIABLE}.")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise OneDiffError(f"Cannot listen on port {port} of {host}: {error}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's end may wait 40 ms for an ACK
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def _handling(handler: Callable[..., object]) -> Iterator[None]:
    earlier = {number: signal.signal(number, handler) for number in SIGNALS}
    try:
        yield
    finally:
        for number, old in earlier.items():
            signal.signal(number, old)
