"""Sending chats to an OpenAI-compatible API: concurrently, with retries, and never twice."""

import hashlib
import json
import os
import random
import re
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import Any
from urllib.parse import urlsplit

from gluetune.errors import RunError, UsageError, needing_extra
from gluetune.messages import log
from gluetune.pipeline.language_models.reply_cache import ReplyCache
from gluetune.progress import progress
from gluetune.recipes.arguments import Runtime
from gluetune.runs.record import Usage

API_PREFIX = "openai:"
#: The messages of one request, each with its `role` and `content`.
Chat = list[dict[str, str]]

_OPENAI = "https://api.openai.com/v1"
_RETRIES, _RETRIES_TO_CONNECT = 10, 2
# Unless the server names a wait, it doubles from the first to the longest, so the retries outlast a minute.
_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_NAMED_WAIT = 0.5, 16.0, 300.0
_PASSING_STATUSES = (408, 409, 429)
_TRIES_IF_EMPTY = 3
# With these an API refuses one row, and would answer the others.
_ROW_REFUSALS = ("content_filter", "content_policy_violation", "invalid_prompt")
# llama.cpp and vLLM have no code for a row that is too long.
_TOO_LONG = re.compile(r"exceeds the available context size|maximum context length|maximum model length")
_LONGEST_REASON = 300
# A shorter key is a placeholder for a local server, and may well occur in an answer.
_SHORTEST_SECRET = 8


def is_api_model(model: object) -> bool:
    """Return whether a MODEL argument names a model behind an API."""
    return isinstance(model, str) and model.startswith(API_PREFIX)


def base_url(runtime: Runtime) -> str:
    """Return the address that the user chose, and refuse one that is malformed or may hold a secret."""
    url = (runtime.base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI).strip().rstrip("/")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc or parts.query or parts.fragment:
        raise UsageError(
            "bad_url",
            "--base-url must be an address such as http://localhost:8000/v1, with no password and no query. "
            "The key goes in OPENAI_API_KEY.",
        )
    return url


def _backoff(failures: int) -> float:
    """Return the seconds before the next try, with jitter so that the threads do not return together."""
    return min(_FIRST_WAIT * 2**failures, _LONGEST_WAIT) * random.Random().uniform(0.75, 1.25)


def _named_wait(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that a failed request's headers ask to wait, if they give a number."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) / per_second
    return None


def _text_of(content: object) -> str:
    """Return a message's text. Some servers send it in parts, among which is the model's reasoning."""
    if isinstance(content, list):
        parts = (part for part in content if isinstance(part, dict) and part.get("type") == "text")
        return "".join(_text_of(part.get("text")) for part in parts)
    return content if isinstance(content, str) else ""


class Endpoint:
    """One model behind an API. `usage` counts all that it has been asked so far."""

    def __init__(self, model: str, runtime: Runtime, max_new_tokens: int | None) -> None:
        self.usage = Usage()
        self._name, self._url, self._runtime = model.removeprefix(API_PREFIX), base_url(runtime), runtime
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        self._max_new_tokens = max_new_tokens
        self._settings: dict[str, Any] = {"temperature": 0, "max_tokens": max_new_tokens}
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._next_start = self._paused_until = 0.0

    def replies(self, chats: Sequence[Chat]) -> list[str]:
        """Return the reply to each chat, which is empty if the API gave none."""
        keys = [
            hashlib.sha256(json.dumps([chat, self._max_new_tokens]).encode()).hexdigest() for chat in chats
        ]
        with ReplyCache(self._url, self._name) as cache:
            new = {key: chat for key, chat in zip(keys, chats, strict=True) if cache.get(key) is None}
            cached = len(set(keys)) - len(new)
            self.usage.cached += cached
            log.info(
                f"Sending {len(new):,} requests to {self._name} at {self._url}. "
                f"{cached:,} more replies are in the cache."
            )
            if new:
                self._send_all(new, cache)
            return [cache.get(key) or "" for key in keys]

    def _send_all(self, chats: dict[str, Chat], cache: ReplyCache) -> None:
        with needing_extra("openai", f"{API_PREFIX}{self._name}"):
            import openai

        if self._url == _OPENAI and not self._key:
            raise UsageError(
                "no_api_key", "Set OPENAI_API_KEY, or name a server of your own with --base-url."
            )
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError("bad_api_key", "OPENAI_API_KEY has characters that no key has. Copy it again.")
        client = openai.OpenAI(
            base_url=self._url,
            api_key=self._key or "none",
            timeout=self._runtime.request_timeout,
            max_retries=0,  # Its own retries could be neither interrupted nor spaced out.
        )

        too_long: list[openai.BadRequestError] = []

        def send(key: str) -> None:
            try:
                reply = self._ask(client, chats[key])
            except openai.BadRequestError as error:
                if error.code != "context_length_exceeded" and not _TOO_LONG.search(error.message):
                    raise
                too_long.append(error)  # It cost nothing, and a server can be given more room.
                return
            if reply is not None:
                cache.put(key, reply)

        first, *others = chats
        pool = ThreadPoolExecutor(self._runtime.concurrency)
        self._stopped.clear()
        try:
            with progress("Asking", len(chats)) as show_progress:
                # One request goes ahead, so that a wrong address, key or name is reported at once.
                send(first)
                for done, sent in enumerate(as_completed([pool.submit(send, key) for key in others]), 2):
                    sent.result()
                    show_progress(done, "")
            if too_long and not (self.usage.requests or self.usage.cached):
                raise too_long[0]  # If no row fits, the fault is in the settings.
        except openai.OpenAIError as error:
            raise self._failure(error) from None
        finally:
            self._stopped.set()
            pool.shutdown(cancel_futures=True)  # Open requests are paid for, so their replies are awaited.
            client.close()
            used = self.usage
            log.info(
                f"{used.requests:,} requests used {used.prompt_tokens:,} prompt tokens and "
                f"{used.completion_tokens:,} completion tokens."
            )

    def _request(self, client: Any, chat: Chat) -> Any:
        """Send one request until it is answered, or has failed for good."""
        import openai

        failures = 0
        while True:
            self._wait_for_turn()
            settings = self._settings
            try:
                return client.chat.completions.create(model=self._name, messages=chat, **settings)
            except openai.BadRequestError as error:
                # Reasoning models have a fixed temperature, and another name for the limit.
                if error.param not in {"temperature", "max_tokens"} & settings.keys():
                    raise
                renamed = (
                    {"max_completion_tokens": self._max_new_tokens} if error.param == "max_tokens" else {}
                )
                self._settings = {key: settings[key] for key in settings if key != error.param} | renamed
            except openai.APIConnectionError as error:
                is_absent = not (self.usage.requests or isinstance(error, openai.APITimeoutError))
                if failures >= (_RETRIES_TO_CONNECT if is_absent else _RETRIES):
                    raise
                self._stopped.wait(_backoff(failures))
                failures += 1
            except openai.APIStatusError as error:
                may_pass = error.status_code in _PASSING_STATUSES or error.status_code >= 500
                seconds = _named_wait(error.response.headers) or _backoff(failures)
                is_hopeless = error.code == "insufficient_quota" or seconds > _LONGEST_NAMED_WAIT
                if failures >= _RETRIES or is_hopeless or not may_pass:
                    raise
                if error.status_code == 429:  # The limit is the account's, so every thread waits.
                    with self._lock:
                        self._paused_until = max(self._paused_until, time.monotonic() + seconds)
                self._stopped.wait(seconds)
                failures += 1

    def _ask(self, client: Any, chat: Chat) -> str | None:
        """Return one reply, or None if it stays empty though it neither ran out of tokens nor was refused."""
        import openai

        for _ in range(_TRIES_IF_EMPTY):
            try:
                response = self._request(client, chat)
            except openai.BadRequestError as error:
                if error.code in _ROW_REFUSALS:
                    return ""
                raise
            except json.JSONDecodeError:
                response = None
            if getattr(response, "choices", None) is None or getattr(response, "error", None):
                raise RunError(
                    "api_failed",
                    f"{self._url} did not reply with a chat completion. Check that --base-url is the API's "
                    "address, which usually ends in /v1. Repeating the command sends only the missing rows.",
                )
            self._count(getattr(response, "usage", None))
            choice = (response.choices or [None])[0]
            content = getattr(getattr(choice, "message", None), "content", None)
            text = self._without_key(_text_of(content))
            if text.strip() or getattr(choice, "finish_reason", None) in ("length", "content_filter"):
                return text
        return None

    def _count(self, tokens: Any) -> None:
        with self._lock:
            self.usage.requests += 1
            self.usage.prompt_tokens += getattr(tokens, "prompt_tokens", 0) or 0
            self.usage.completion_tokens += getattr(tokens, "completion_tokens", 0) or 0

    def _wait_for_turn(self) -> None:
        """Wait out any rate limit, and space the requests out to `--requests-per-minute`."""
        rate = self._runtime.requests_per_minute
        with self._lock:
            start = max(self._next_start, self._paused_until, time.monotonic())
            self._next_start = start + 60 / rate if rate else 0.0
        if self._stopped.wait(start - time.monotonic()):
            raise CancelledError

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_SECRET else text

    def _failure(self, error: Exception) -> UsageError | RunError:
        """Build the error for a request that failed for good. A server's message may quote the key."""
        body, status = getattr(error, "body", None), getattr(error, "status_code", None)
        said = body.get("message") or body if isinstance(body, dict) else error
        reason = " ".join(self._without_key(str(said)).split())[:_LONGEST_REASON].rstrip(".")
        fault = f"{self._name} at {self._url} failed{f' with status {status}' if status else ''}: {reason}."
        remedies = {
            400: "Check the model's name and --max-new-tokens.",
            401: "Check OPENAI_API_KEY.",
            403: "Check that OPENAI_API_KEY may use this model.",
            404: "Check the model's name, and --base-url, which usually ends in /v1.",
        }
        if status in remedies:
            return UsageError("api_refused", f"{fault} {remedies[status]}")
        remedy = "Lower --concurrency or --requests-per-minute" if status == 429 else "Check the server"
        return RunError(
            "api_failed", f"{fault} {remedy}, and repeat the command. The replies so far are kept."
        )
