"""The routes, and who may call them."""

import ipaddress
import secrets
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mlxrunner.api import completion, lifetime, openai, openai_chat, openai_text, score, status, systemone
from mlxrunner.api.exchange import Endpoint, Exchange, Handler, Service, json_error, plain_error
from mlxrunner.request import RequestError

_ROUTES: list[tuple[str, str, Handler, Callable[[RequestError], Response]]] = [
    ("POST", "/completion", completion.completion, plain_error),
    ("GET", "/health", status.health, json_error),
    ("GET", "/v1/status", status.status, json_error),
    ("GET", "/metrics", status.metrics, json_error),
    ("POST", "/tokenize", status.tokenize_json, plain_error),
    ("POST", "/v1/tokenize", status.tokenize_text, plain_error),
    ("POST", "/v1/detokenize", status.detokenize, plain_error),
    ("POST", "/v1/embeddings", status.embeddings, plain_error),
    ("POST", "/v1/score", score.score, plain_error),
    ("POST", "/v1/systemone", systemone.systemone, systemone.error_response),
    ("POST", "/v1/prewarm", systemone.prewarm, systemone.error_response),
    ("GET", "/v1/models", status.models, openai.error_response),
    ("POST", "/v1/completions", openai_text.completions, openai.error_response),
    ("POST", "/v1/chat/completions", openai_chat.chat_completions, openai.error_response),
    ("POST", "/v1/template", openai_chat.template, openai.error_response),
    ("POST", "/v1/cache/save", lifetime.save, json_error),
    ("POST", "/v1/cache/load", lifetime.load, json_error),
    ("POST", "/v1/cache/reset", lifetime.reset, json_error),
    ("POST", "/v1/unload", lifetime.unload, json_error),
]


def is_loopback(host: str) -> bool:
    try:
        return host.lower().rstrip(".") == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _guard(api_key: str | None, headers: Headers) -> None:
    """Without a key, only programs on this machine get in: a web page sends an Origin, or a Host of its own."""
    if api_key:
        scheme, _, offered = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(
            offered.strip().encode("latin-1"), api_key.encode()
        ):
            raise RequestError(401, "this runner needs its API key, as `Authorization: Bearer KEY`")
        return
    try:
        host = urlsplit("//" + headers.get("host", "localhost")).hostname or ""
    except ValueError:
        host = ""
    if not is_loopback(host):
        raise RequestError(403, "the Host header must be a loopback address, unless the runner has an --api-key")
    if "origin" in headers:
        raise RequestError(403, "requests with an Origin header come from web pages and are refused")


def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return json_error(RequestError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}"))


def create_app(service: Service, active: set[Exchange]) -> Starlette:
    guard = partial(_guard, service.settings.api_key)
    routes = [
        Route(path, Endpoint(handler, on_error, service, active, guard), methods=[method])
        for method, path, handler, on_error in _ROUTES
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
