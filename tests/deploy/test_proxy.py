"""Tests the proxy's middleware on the messages that Serve writes for its own refusals."""

import asyncio
import json
from unittest import mock

import pytest
from ray.serve._private.http_util import get_http_response_status, send_http_response_on_exception
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from outrider.deploy.proxy import ProxyMiddleware, Traffic
from outrider.deploy.replies import REPLICA_LOST


class Connection:
    """Stands for uvicorn's request cycle, whose `send` the middleware is given."""

    def __init__(self):
        self.transport = mock.Mock()
        self.messages = []

    async def send(self, message):
        self.messages.append(message)


@pytest.mark.parametrize(
    ("error", "status"),
    [(BackPressureError(2, 2, status_code=429), 429), (DeploymentUnavailableError("Outrider"), 503)],
)
def test_serves_own_refusal_gets_openais_shape_and_a_log_line(error, status):
    connection = Connection()
    log = mock.Mock()

    async def serve(_scope, _receive, send):
        for message in send_http_response_on_exception(get_http_response_status(error, None, "id"), False):
            await send(message)

    async def main():
        scope = {"type": "http", "path": "/v1/completions", "headers": []}
        await ProxyMiddleware(serve, Traffic(), log)(scope, None, connection.send)

    asyncio.run(main())
    start, body = connection.messages
    assert (start["status"], dict(start["headers"])[b"retry-after"]) == (status, b"1")
    assert json.loads(body["body"])["error"]["message"] == error.message
    log.write.assert_called_once_with("/v1/completions", status, mock.ANY)


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_lost_replica_is_reported_in_anthropics_shape_on_its_route(has_begun):
    connection = Connection()

    async def serve(_scope, _receive, send):
        if has_begun:
            await send(
                {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}
            )

    async def main():
        scope = {"type": "http", "path": "/prefix/v1/messages", "headers": []}
        await ProxyMiddleware(serve, Traffic(), mock.Mock())(scope, None, connection.send)

    asyncio.run(main())
    error = json.dumps({"type": "error", "error": {"type": "overloaded_error", "message": REPLICA_LOST.message}})
    assert connection.messages[-1]["body"].decode() == (f"event: error\ndata: {error}\n\n" if has_begun else error)
