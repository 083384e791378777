"""MCP over HTTP and stdio, to the official SDK's client."""

import asyncio
import gzip
import http.client
import json
import re
import sys
from contextlib import asynccontextmanager

import pytest

from tests.server.bodies import QUESTIONS, STATE, assert_refused
from tests.server.process import Server, wait_until

pytestmark = pytest.mark.full

KEY = {"Authorization": "Bearer s3cret"}
HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
BODY = {"state": STATE, "questions": QUESTIONS}
PAGE = "https://app.example.com"


def call(arguments):
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "decide", "arguments": arguments}}


@pytest.fixture(scope="module")
def served(small):
    limits = "--max-questions", 2, "--max-body-bytes", 5000
    with Server(small, "--device", "cpu", "--mcp", "--api-key", "s3cret", "--cors-origin", PAGE, *limits) as server:
        yield server
        assert "Traceback" not in server.log


@asynccontextmanager
async def connected(server, mode="auto"):
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    async with (
        httpx2.AsyncClient(headers=KEY, trust_env=False, timeout=300) as http,
        Client(streamable_http_client(f"{server.url}/mcp", http_client=http), mode=mode) as client,
    ):
        yield client


async def check_tools(client, served):
    import jsonschema
    from mcp import MCPError

    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert list(tools) == ["decide", "decide_many", "list_models"]
    many = {"states": [STATE, {"a": 1}], "questions": QUESTIONS}
    for name, route, body in ("decide", "/v1/systemone", BODY), ("decide_many", "/v1/systemone/batch", many):
        jsonschema.validate(body, tools[name].input_schema)
        result = await client.call_tool(name, body)
        assert result.structured_content == json.loads(result.content[0].text) == served.answer(route, body, KEY)
    assert (await client.call_tool("list_models")).structured_content["data"][0]["id"] == "small"
    for arguments, cause in [
        ({"state": STATE, "questions": QUESTIONS | {"third": {"type": "noul"}}}, "--max-questions is 2"),
        ({"state": STATE, "questions": {"q": {"type": "essay"}}}, "the type 'essay' is unknown"),
        ({"questions": QUESTIONS}, '"state" is missing'),
    ]:
        result = await client.call_tool("decide", arguments)
        assert result.is_error and cause in result.content[0].text
    with pytest.raises(MCPError, match="there is no tool 'write'"):
        await client.call_tool("write")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_over_http_the_tools_give_what_the_routes_do(served, mode):
    async def check():
        async with connected(served, mode) as client:
            await check_tools(client, served)

    asyncio.run(check())


def test_over_stdio_the_tools_give_what_the_routes_do(served, small):
    from mcp import Client, StdioServerParameters

    async def check():
        arguments = ["-m", "adjudge", "mcp", str(small), "--device", "cpu", "--max-questions", "2"]
        async with Client(StdioServerParameters(command=sys.executable, args=arguments)) as client:
            await check_tools(client, served)

    asyncio.run(check())


def test_the_key_the_origins_and_the_size_of_a_body_hold(served):
    def post(body, **more):
        return served.post("/mcp", body, HEADERS | KEY | more)

    assert_refused(served.post("/mcp", call(BODY), HEADERS), 401, "API key")
    assert_refused(served.get("/mcp", KEY), 405, "POST")
    assert_refused(post(call({"state": "a" * 5000})), 413, "--max-body-bytes")
    assert [post(call(BODY), Origin=page).status for page in (PAGE, "https://other.example.com")] == [200, 403]
    assert post(b"{").status == 400
    assert post(call(BODY | {"state": [float("nan")]})).json["result"]["isError"]
    zipped = post(gzip.compress(json.dumps(call(BODY)).encode()), **{"Content-Encoding": "gzip"})
    assert zipped.json == post(call(BODY)).json


def test_a_call_is_counted_and_logged(served):
    def counts():
        text = served.get("/metrics", KEY).body.decode()
        patterns = r'adjudge_requests_total\{task="noul"\} (.*)', r'\{route="/mcp",status="200"\} (.*)'
        return [float((re.findall(pattern, text) or [0])[0]) for pattern in patterns]

    answers, replies = counts()
    good, bad = (served.post("/mcp", call(each), HEADERS | KEY).headers["x-request-id"] for each in (BODY, {}))
    assert counts() == [answers + 1, replies + 2]
    wait_until(lambda: bad in served.log)
    assert re.search(rf"{good} \S+ POST /mcp 200 \S+ model=small\n.*{bad} .*ms error=invalid_request\n", served.log)


def test_calls_share_the_queue_and_a_client_that_leaves_frees_its_place(gated):
    with gated("--mcp", "--queue-cap", 2) as server, server.held():
        waiting = http.client.HTTPConnection("127.0.0.1", server.port)
        waiting.request("POST", "/mcp", json.dumps(call(BODY)), HEADERS)
        server.wait_for_queue(1)
        refused = server.post("/mcp", call(BODY), HEADERS).json["result"]
        assert refused["isError"] and "--queue-cap is 2" in refused["content"][0]["text"]
        waiting.close()
        wait_until(lambda: "POST /mcp 499" in server.log)
        wait_until(lambda: server.metric("adjudge_in_flight") == 1, 30)
        assert "Traceback" not in server.log
