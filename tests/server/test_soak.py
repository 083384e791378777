"""Ten minutes of decisions, text, bad requests and disconnects: every answer is the right one, and memory levels off.

On the CPU a result does not depend on its neighbours or on the cache, so each reply must equal, to the last digit, that
of a model in this process which reuses nothing. $SOAK_SECONDS sets another length.
"""

import http.client
import json
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count

import pytest

import adjudge
from adjudge.server.body import zstd
from tests.server.bodies import TICKETS, official_fields
from tests.server.process import HOST, Server, http_request, wait_until
from tests.support.decoders import random_decoder

CLIENTS, ROUNDS, CONTEXT = 32, 10, 1024
DECIDE, CHAT = "/v1/systemone", "/v1/chat/completions"
DECODERS = ("llama", "qwen3_5")  # pages alone, and pages with recurrent state
WORDS = " ".join(str(ticket["state"]) for ticket in TICKETS).split()
INVALID = [
    (DECIDE, b"{", 400),
    (DECIDE, b"[" * 5000, 400),
    (DECIDE, {"state": "late " * 600, "questions": {"q": {"type": "noul"}}}, 400),
    (DECIDE, {"state": "late", "questions": {"q": {"type": "bool"}}}, 400),
    (DECIDE, b" " * (2**20 + 1), 413),
    (CHAT, {"messages": [{"role": "user", "content": "late " * 2 * CONTEXT}], "stream": True}, 400),
    (CHAT, {"messages": [{"role": "user", "content": "late"}], "model": "absent"}, 404),
]


class Client:
    """One kept connection. Each kind of request is a method, and its number seeds all that is random about it."""

    def __init__(self, server, models):
        self.server, self.models = server, models
        self.connection = http.client.HTTPConnection(HOST, server.port, timeout=300)

    def run(self, numbers, deadline):
        """How many requests of each kind it made."""
        kinds = Counter()
        with closing(self.connection):
            while time.monotonic() < deadline:
                self.number = next(numbers)
                self.rng = random.Random(self.number)
                [kind] = self.rng.choices(list(MIX), list(MIX.values()))
                kind(self)
                kinds[kind.__name__] += 1
        return kinds

    def decide(self):
        body = self._decision(self.rng.choices(list(self.models), [8, 1, 1])[0])
        if self.rng.random() < 0.2:
            reply = self._post(DECIDE, zstd.compress(json.dumps(body).encode()), {"Content-Encoding": "zstd"})
        else:
            reply = self._post(DECIDE, body)
        expected = self.models[body["model"]].decide(body["state"], body["questions"]).to_dict()
        assert official_fields(json.loads(reply)["answers"]) == expected["answers"], self.number

    def chat(self):
        body = self._chat()
        reply = json.loads(self._post(CHAT, body))
        [choice] = reply["choices"]
        self._check_text(body, choice["message"], choice["finish_reason"], reply["usage"])

    def stream(self):
        body = self._chat()
        events = self._post(CHAT, body | {"stream": True, "stream_options": {"include_usage": True}})
        *chunks, last, end = (line.removeprefix(b"data: ") for line in events.splitlines() if line)
        choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
        fields = "content", "reasoning_content"
        message = {field: "".join(each["delta"].get(field) or "" for each in choices) for field in fields}
        assert end == b"[DONE]", self.number
        self._check_text(body, message, choices[-1]["finish_reason"], json.loads(last)["usage"])

    def refused(self):
        route, body, status = self.rng.choice(INVALID)
        assert json.loads(self._post(route, body, status=status))["error"]["status"] == status

    def leave_queued(self):
        chat = self._chat() | {"max_tokens": None, "ignore_eos": True}
        with self.server.begin(*self.rng.choice([(DECIDE, self._decision("tiny")), (CHAT, chat)])):
            self._wait_a_turn()

    def leave_half_sent(self):
        with self.server.connect() as other:
            other.sendall(http_request(DECIDE, self._decision("tiny"))[:-9])
            self._wait_a_turn()

    def leave_mid_stream(self):
        body = self._chat() | {"max_tokens": None, "ignore_eos": True, "stream": True}
        with self.server.begin(CHAT, body) as other, closing(http.client.HTTPResponse(other)) as response:
            response.begin()
            assert response.status == 200 and response.readline().startswith(b"data: "), self.number

    def _text(self):
        """Of random length, and with a word that no other has."""
        length = min(200, int(self.rng.expovariate(1 / 25)))
        return " ".join([f"case{self.number}", *self.rng.choices(WORDS, k=length)])

    def _decision(self, model):
        questions = dict(self.rng.sample(list(TICKETS[0]["questions"].items()), self.rng.choice([0, 0, 1, 2])))
        own = {"type": "noul", "instructions": f"Is it {self.number}?"}
        return {"model": model, "state": self._text(), "questions": questions | {"own": own}}

    def _chat(self):
        """One of a few system prompts comes first, so that prefixes are shared."""
        system = " ".join(WORDS[: self.rng.choice([3, 60, 90])])
        return {
            "model": self.rng.choice(DECODERS),
            "messages": [{"role": "system", "content": system}, {"role": "user", "content": self._text()}],
            "max_tokens": self.rng.randint(1, 48),
            "temperature": self.rng.choice([0, 0.8]),
            "seed": self.number,
        }

    def _check_text(self, body, message, finish_reason, usage):
        options = dict(body)
        expected = self.models[options.pop("model")].chat(**options)
        assert (message["content"] or "", message.get("reasoning_content") or "") == (
            expected.text,
            expected.reasoning or "",
        ), self.number
        assert (finish_reason, usage["completion_tokens"]) == (expected.finish_reason, expected.completion_tokens)

    def _post(self, route, body, headers=None, status=200):
        self.connection.request("POST", route, body if isinstance(body, bytes) else json.dumps(body), headers or {})
        response = self.connection.getresponse()
        reply = response.read()
        assert response.status == status, (self.number, reply)
        return reply

    def _wait_a_turn(self):
        """So that the server has read what another connection sent."""
        self.connection.request("GET", "/health")
        self.connection.getresponse().read()


MIX = {
    Client.decide: 50,
    Client.chat: 10,
    Client.stream: 10,
    Client.refused: 10,
    Client.leave_queued: 10,
    Client.leave_half_sent: 5,
    Client.leave_mid_stream: 5,
}


def fill_word_memory(server):
    """Tokenizers remember up to 65,536 words. With those in place, what grows later is a leak."""
    for model in "tiny", *DECODERS:
        for first in range(0, 66_000, 1000):
            state = " ".join(f"word{number}" for number in range(first, first + 1000))
            body = {"model": model, "state": state, "questions": {"q": {"type": "noul"}}}
            assert server.post(DECIDE, body).json["error"]["code"] == "context_length_exceeded"


def is_idle(server):
    return not any(server.metric(f"adjudge_{name}") for name in ("in_flight", "queue_depth", "running_sequences"))


@pytest.mark.verify
def test_one_server_stays_right_and_level(tiny, tmp_path):
    seconds = float(os.environ.get("SOAK_SECONDS", 600))
    folders = [tiny, *(random_decoder(tmp_path / name, name) for name in DECODERS)]
    numbers, kinds, resident = count(), Counter(), []
    with ExitStack() as stack:
        # The cache is too small for all clients, so replies are put back and prefixes evicted.
        flags = "--device", "cpu", "--decimals", 12, "--context", CONTEXT, "--cache-tokens", CONTEXT
        server, pool = stack.enter_context(Server(*folders, *flags)), stack.enter_context(ThreadPoolExecutor(CLIENTS))
        settings = {"device": "cpu", "threads": 1, "decimals": 12, "context": CONTEXT, "prefix_cache": False}
        models = {folder.name: stack.enter_context(adjudge.load(folder, **settings)) for folder in folders}
        fill_word_memory(server)
        for _ in range(ROUNDS):
            deadline = time.monotonic() + seconds / ROUNDS
            for client in [pool.submit(Client(server, models).run, numbers, deadline) for _ in range(CLIENTS)]:
                kinds += client.result()
            wait_until(lambda: is_idle(server))
            resident.append(round(server.memory(), 1))
        print(f"\n{kinds.total():,} requests in {seconds:g} s: {dict(kinds)}; resident MiB by round: {resident}")
        wait_until(lambda: server.metric("adjudge_process_open_fds") < 30)
        assert len(kinds) == len(MIX)
        assert server.metric("adjudge_http_requests_total", status="499") > kinds["leave_queued"] / 2
        assert server.metric("adjudge_generation_tokens_total", kind="cached") > 0
        server.process.terminate()
        assert server.process.wait(300) == 0 and "Traceback" not in server.log
    assert resident[-1] - resident[ROUNDS // 2 - 1] < 6  # each thousand requests that were kept would add 3
