"""Talks to an engine's HTTP server. The key stays in here: no message or attribute shows it."""

import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

import httpx

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.targets.engine import KEY_VARIABLE

# An engine that has just failed may be hung, and the error should not wait for a second full timeout.
CLEANUP_SECONDS = 5.0
SECONDS_BEFORE_NOTICE = 4.0
_LONGEST_QUOTE = 400
# Lets httpx report a connection that never opened, which is not silence.
_GRACE_SECONDS = 0.25
# Every other route answers in JSON.
_PLAIN_ROUTES = ("health", "flush_cache", "release_memory_occupation", "resume_memory_occupation")
_logger = logging.getLogger(__name__)


class Refusal(RunError):
    """The server answered, and said no."""


class Silence(RunError):
    """The server took the request, and gave no answer in time."""


class Server:
    def __init__(self, kind: str, url: str, timeout: float, quiet: bool = False) -> None:
        """Unless `quiet`, it says so the first time that a route keeps it waiting."""
        self.address = parse_url(url)
        self.name, self.timeout = f"{kind} at {url.rstrip('/')}", timeout
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that a key cannot have. Set it again.")
        self._client = httpx.Client(
            base_url=self.address,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            # A proxy must not get the key; and servers close idle connections just as they are reused.
            trust_env=False,
            limits=httpx.Limits(max_keepalive_connections=0),
        )
        self._interruption: Future[Any] = Future()
        self._quiet, self._announced = quiet, {"health"}

    def say_waiting(self, what: str, seconds: float) -> None:
        """A warning, since nothing less shows in a program that has not set up logging."""
        _logger.warning("Waiting up to %g s for %s to %s.", seconds, self.name, what)

    def interrupt(self) -> None:
        """From another thread: the requests under way fail now, whatever the server goes on to do."""
        interruption, self._interruption = self._interruption, Future()
        interruption.set_result(None)

    def get(self, route: str, timeout: float | None = None) -> Any:
        return self._request("GET", route, None, timeout)

    def post(self, route: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> Any:
        return self._request("POST", route, body or {}, timeout)

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Around code that takes an answer apart, which may lack fields or have them in other types."""
        try:
            yield
        except (InputError, RunError):
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise RunError(
                f"{self.name} gave an answer to {what} that cannot be read: {self._quote(fault)}. Check "
                "that the URL is the engine's own, and that its release is a supported one."
            ) from None

    def listen(self) -> socket.socket:
        """On the one address by which this machine reaches the server."""
        family, kind, _, _, target = socket.getaddrinfo(
            self.address.host, self.address.port or 80, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as route:
            route.connect(target)  # sends nothing
            return socket.create_server((route.getsockname()[0], 0), family=family)

    def together(self, what: str, *steps: Callable[[], Any]) -> Sequence[Any]:
        """Runs a request and our side of the transfer that it starts. Either may block if the other fails."""
        futures = [in_background(step) for step in steps]
        done, pending = wait(futures, self.timeout, "FIRST_EXCEPTION")
        errors = [error for future in futures if future in done and (error := future.exception())]
        if errors and isinstance(errors[0], InputError | RunError):
            raise errors[0]
        if errors or pending:
            cause = str(errors[0]).splitlines()[0] if errors else f"no answer within {self.timeout:g} s"
            raise RunError(
                f"{what} {self.name} failed: {cause}. See its log; if it has died, start it again."
            )
        return [future.result() for future in futures]

    def _request(self, method: str, route: str, body: dict[str, Any] | None, timeout: float | None) -> Any:
        timeout = timeout or self.timeout
        request = in_background(lambda: self._client.request(method, route, json=body, timeout=timeout))
        # httpx limits each read, so an answer that trickles would never time out.
        events, left = [request, self._interruption], timeout + _GRACE_SECONDS
        if not self._quiet and route not in self._announced and timeout > CLEANUP_SECONDS:
            left -= SECONDS_BEFORE_NOTICE
            if not wait(events, SECONDS_BEFORE_NOTICE, "FIRST_COMPLETED").done:
                self._announced.add(route)
                self.say_waiting(f"answer /{route}", timeout)
        done = wait(events, left, "FIRST_COMPLETED").done
        if done and request not in done:
            raise RunError(f"Stopped waiting for {self.name} to answer /{route}.")
        try:
            response = request.result(0)
        except (httpx.ReadTimeout, TimeoutError):
            raise Silence(f"{self.name} did not answer /{route} within {timeout:g} s. See its log.") from None
        except httpx.HTTPError as error:
            raise RunError(
                f"{self.name} cannot be reached for /{route} ({self._quote(repr(error))}). See its log; if "
                "it has died, start it again."
            ) from None
        if response.status_code in (401, 403):
            raise InputError(
                f"{self.name} refused /{route} with HTTP {response.status_code}. Start it with an admin key "
                f"(SGLang: SGLANG_ADMIN_API_KEY), and put the same key in {KEY_VARIABLE}."
            )
        try:
            answer = response.json()
        except ValueError:
            answer = response.text
        if response.is_success and not isinstance(answer, dict | list) and route not in _PLAIN_ROUTES:
            raise RunError(
                f"{self.name} answered /{route} with something other than the engine's JSON: "
                f"{self._quote(repr(response.text))}. Check that no proxy or other server has that address."
            )
        if not response.is_success or (isinstance(answer, dict) and answer.get("success") is False):
            said = answer.get("message", answer) if isinstance(answer, dict) else answer
            raise Refusal(
                f"{self.name} answered /{route} with HTTP {response.status_code}: {self._quote(said)}"
            )
        return answer

    def _quote(self, text: object) -> str:
        return (str(text).replace(self._key, "[key]") if self._key else str(text))[:_LONGEST_QUOTE]


def parse_url(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        address = httpx.URL()
    if "@" in url:
        raise InputError(f"An engine's URL must not hold a user or password. Put the key in {KEY_VARIABLE}.")
    if address.scheme not in ("http", "https") or not address.host:
        raise InputError(f"'{url}' is not an engine's URL. Write it like http://127.0.0.1:30000.")
    return address


def in_background[T](step: Callable[[], T]) -> Future[T]:
    """On a daemon thread, so that a step that never returns cannot keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(step())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
