"""A reply in OpenAI's Responses protocol, built piece by piece, and the events that tell a stream of each piece."""

import secrets
import time
from collections.abc import Sequence
from itertools import count
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from adjudge.server.protocols.responses_input import (
    FunctionChoice,
    FunctionTool,
    PlainFormat,
    ResponsesBody,
    TextSettings,
)
from adjudge.server.protocols.system_one import SystemOneAnswer
from adjudge.server.protocols.text_chat import ReplyCall, TokenLogprob
from adjudge.server.protocols.usage import TokenUsage

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag_field="type", tag="output_text"):
    text: str
    logprobs: list[TokenLogprob] = []
    annotations: list[Any] = []


class ReasoningText(Struct, tag_field="type", tag="reasoning_text"):
    text: str


class _OutputItem(Struct, tag_field="type"):
    id: str
    status: ItemStatus


class OutputMessage(_OutputItem, tag="message"):
    content: list[OutputText] = []
    role: Literal["assistant"] = "assistant"


class OutputReasoning(_OutputItem, tag="reasoning"):
    content: list[ReasoningText] = []
    summary: list[Any] = []


class OutputCall(_OutputItem, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class ResponsesReply(Struct, kw_only=True):
    """A decision model adds `answers`, which are those of `/v1/systemone`."""

    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    output: list[OutputMessage | OutputReasoning | OutputCall] = []
    usage: TokenUsage | None = None
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    instructions: str | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: list[FunctionTool]
    tool_choice: FunctionChoice
    parallel_tool_calls: bool
    text: TextSettings
    metadata: dict[str, str]
    store: bool = False
    answers: dict[str, SystemOneAnswer] | UnsetType = UNSET
    warnings: list[str] | UnsetType = UNSET


class ResponseBuilder:
    """Builds `reply`, and queues an event for each change. An event holds copies, which later changes leave alone."""

    def __init__(self, body: ResponsesBody, model: str, warnings: Sequence[str]) -> None:
        self.reply = ResponsesReply(
            id=_new_id("resp"),
            created_at=int(time.time()),
            model=model,
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            temperature=body.temperature,
            top_p=body.top_p,
            tools=body.tools or [],
            tool_choice=body.tool_choice or "auto",
            parallel_tool_calls=body.parallel_tool_calls is not False,
            text=body.text if body.text and body.text.format else TextSettings(PlainFormat()),
            metadata=body.metadata or {},
            warnings=list(warnings) or UNSET,
        )
        self._events: list[object] = []
        self._numbers = count()
        self._open: OutputMessage | OutputReasoning | None = None  # the item that deltas add to
        self._deltas: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._announce("created")
        self._announce("in_progress")

    def take_events(self) -> list[object]:
        """Return the events since the last call."""
        events, self._events = self._events, []
        return events

    def add_reasoning(self, delta: str) -> None:
        if not isinstance(self._open, OutputReasoning):
            self._begin(OutputReasoning(_new_id("rs"), "in_progress"), ReasoningText(""))
        self._deltas.append(delta)
        self._emit_for_part("reasoning_text.delta", delta=delta)

    def add_text(self, delta: str, logprobs: Sequence[TokenLogprob] = ()) -> None:
        if not isinstance(self._open, OutputMessage):
            self._begin(OutputMessage(_new_id("msg"), "in_progress"), OutputText(""))
        self._deltas.append(delta)
        self._logprobs += logprobs
        self._emit_for_part("output_text.delta", delta=delta, logprobs=logprobs)

    def add_call(self, call: ReplyCall) -> None:
        self._close("completed")
        item = OutputCall(_new_id("fc"), "in_progress", call.id, call.function.name, "")
        arguments, place = call.function.arguments, {"item_id": item.id, "output_index": len(self.reply.output)}
        self._emit("output_item.added", output_index=len(self.reply.output), item=item)
        self._emit("function_call_arguments.delta", **place, delta=arguments)
        self._emit("function_call_arguments.done", **place, name=item.name, arguments=arguments)
        self._append(replace(item, status="completed", arguments=arguments))

    def end(self, usage: TokenUsage, is_cut: bool = False) -> None:
        """`is_cut` says that the reply ran out of tokens."""
        status: ItemStatus = "incomplete" if is_cut else "completed"
        self._close(status)
        self.reply.status, self.reply.usage = status, usage
        if is_cut:
            self.reply.incomplete_details = {"reason": "max_output_tokens"}
        self._announce(status)

    def fail(self, message: str) -> None:
        self._close("incomplete")
        self.reply.status, self.reply.error = "failed", {"code": "server_error", "message": message}
        self._announce("failed")

    def _begin(self, item: OutputMessage | OutputReasoning, part: OutputText | ReasoningText) -> None:
        self._close("completed")
        self._open, self._deltas, self._logprobs = item, [], []
        self._emit("output_item.added", output_index=len(self.reply.output), item=item)
        self._emit_for_part("content_part.added", part=part)

    def _close(self, status: ItemStatus) -> None:
        if self._open is None:
            return
        text = "".join(self._deltas)
        part: OutputText | ReasoningText
        if isinstance(self._open, OutputMessage):
            part = OutputText(text, self._logprobs)
            self._emit_for_part("output_text.done", text=text, logprobs=self._logprobs)
        else:
            part = ReasoningText(text)
            self._emit_for_part("reasoning_text.done", text=text)
        self._emit_for_part("content_part.done", part=part)
        self._append(replace(self._open, status=status, content=[part]))
        self._open = None

    def _append(self, item: OutputMessage | OutputReasoning | OutputCall) -> None:
        self._emit("output_item.done", output_index=len(self.reply.output), item=item)
        self.reply.output.append(item)

    def _announce(self, change: str) -> None:
        self._emit(change, response=replace(self.reply, output=list(self.reply.output)))

    def _emit_for_part(self, change: str, **fields: object) -> None:
        assert self._open
        self._emit(change, item_id=self._open.id, output_index=len(self.reply.output), content_index=0, **fields)

    def _emit(self, change: str, **fields: object) -> None:
        self._events.append({"type": f"response.{change}", "sequence_number": next(self._numbers), **fields})


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
