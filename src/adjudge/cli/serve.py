"""`adjudge serve`"""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from adjudge.checkpoint.sources.source import DEFAULT_MODEL, VARIANTS
from adjudge.cli.cluster import Address, Replicas, chosen_cluster
from adjudge.cli.options import ModelFlags, option, switch
from adjudge.decisions.stored import read_questions
from adjudge.engine.batcher import QueueOrder, Scheduling
from adjudge.errors import SettingError, quote
from adjudge.server.config import Limits, ServerConfig
from adjudge.server.mcp import require_sdk

_KEY_VARIABLES = ("ADJUDGE_API_KEY", "LAYA_API_KEY")
_LOG_LEVELS = ("debug", "info", "warning", "error")


def api_key_from_environment() -> str | None:
    return next(filter(None, map(os.environ.get, _KEY_VARIABLES)), None)


def serve(
    flags: ModelFlags,
    source: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help=f"Folders, GGUF files or repository ids. [default: {DEFAULT_MODEL}]"),
    ] = None,
    model: Annotated[list[str] | None, option("MODEL", "The same as an argument.", "-m", "--model")] = None,
    variant: Annotated[
        list[str] | None, option("NAME", f"Of the first model: {', '.join(VARIANTS)} or auto. Repeat it for several.")
    ] = None,
    served_model_name: Annotated[list[str] | None, option("NAME", "What clients call a model. One for each.")] = None,
    questions: Annotated[Path | None, option("FILE", "What is asked of a request that has no questions.")] = None,
    host: Annotated[str, option("ADDRESS", "0.0.0.0 serves other machines too.")] = ServerConfig.host,
    port: Annotated[int, option("N", "0 picks a free one.")] = ServerConfig.port,
    api_key: Annotated[str | None, option("KEY", f"Require this bearer token. [default: ${_KEY_VARIABLES[0]}]")] = None,
    cors_origin: Annotated[list[str] | None, option("URL", "Let its pages call the server. Repeatable.")] = None,
    mcp: Annotated[bool, switch("--mcp", "Also offer the models to agents as MCP tools, at /mcp.")] = False,
    log_level: Annotated[str, option("LEVEL", f"{', '.join(_LOG_LEVELS)}. The access log is info.")] = "info",
    no_access_log: Annotated[bool, switch("--no-access-log", "Do not log each request.")] = False,
    metrics_prefix: Annotated[
        str, option("NAME", "`verdict` keeps Verdict's dashboards.")
    ] = ServerConfig.metrics_prefix,
    policy: Annotated[QueueOrder, typer.Option(help="Order of arrival, or lower `priority` first.")] = "fcfs",
    data_parallel: Annotated[int, option("N", "Replicas, which split the threads or the GPUs.")] = 1,
    max_batch_size: Annotated[int, option("N", "Requests in one batch.")] = 32,
    batch_window_ms: Annotated[float, option("MS", "How long a batch may fill while a GPU runs another.")] = 5,
    queue_cap: Annotated[int, option("N", "Requests that may be queued or running.")] = Limits.queue_cap,
    max_input_tokens: Annotated[int, option("N", "Tokens in a question's row before any cut.")] = 8192,
    max_call_tokens: Annotated[int, option("N", "Tokens in all rows of one call.")] = Limits.max_call_tokens,
    max_body_bytes: Annotated[int, option("N", "A body's size, also when decompressed.")] = Limits.max_body_bytes,
    max_depth: Annotated[int, option("N", "How deep a body's JSON may nest.")] = Limits.max_depth,
    max_questions: Annotated[int, option("N", "Questions about one state.")] = Limits.max_questions,
    max_options: Annotated[int, option("N", "Options or levels of one question.")] = Limits.max_options,
    max_states: Annotated[int, option("N", "States in one call.")] = Limits.max_states,
    upload_timeout: Annotated[float, option("SECONDS", "For a request to arrive.")] = Limits.upload_timeout,
    write_timeout: Annotated[float, option("SECONDS", "For a client to read more of a reply.")] = Limits.write_timeout,
    drain_timeout: Annotated[float, option("SECONDS", "For requests to end after SIGTERM.")] = Limits.drain_timeout,
    ray: Address = None,
    replicas: Replicas = None,
) -> None:
    """Serve models over HTTP, to the clients of System One, OpenAI, Verdict and laya.cpp."""
    if log_level.lower() not in _LOG_LEVELS:
        raise SettingError(f"--log-level must be one of {', '.join(_LOG_LEVELS)}, not {quote(log_level)}")
    log = logging.getLogger("adjudge")
    log.setLevel(log_level.upper())
    if mcp:
        require_sdk()
    if data_parallel < 1 or max_batch_size < 1:
        raise SettingError(f"--{'data-parallel' if data_parallel < 1 else 'max-batch-size'} must be above 0")
    if not 0 <= batch_window_ms <= 60_000:
        raise SettingError(f"--batch-window-ms must be from 0 to 60,000, not {batch_window_ms}")
    scheduling = Scheduling(policy, max_batch_size, batch_window_ms / 1000)
    settings = replace(
        flags.settings(), replicas=data_parallel, max_input_tokens=max_input_tokens, scheduling=scheduling
    )
    if questions is not None:
        settings = replace(settings, questions=read_questions(questions))
    limits = Limits(
        max_body_bytes=max_body_bytes,
        max_depth=max_depth,
        max_questions=max_questions,
        max_options=max_options,
        max_states=max_states,
        max_call_tokens=max_call_tokens,
        queue_cap=queue_cap,
        upload_timeout=upload_timeout,
        write_timeout=write_timeout,
        drain_timeout=drain_timeout,
    )
    if api_key is None:
        api_key = api_key_from_environment()
    access_log = log.isEnabledFor(logging.INFO) and not no_access_log
    config = ServerConfig(host, port, api_key, tuple(cors_origin or ()), access_log, metrics_prefix, limits, mcp=mcp)
    first, *others = [*(source or ()), *(model or ())] or [DEFAULT_MODEL]
    wanted: list[tuple[str, str | None]] = [(first, name) for name in variant or ()] or [(first, None)]
    wanted += [(other, None) for other in others]

    # No other command pays for the libraries of the server, or of Ray.
    cluster = chosen_cluster(ray, replicas)
    if cluster:
        from adjudge.cluster import serving

        serving.run(cluster, wanted, served_model_name or (), settings, config)
    else:
        from adjudge.server.run import run

        run(wanted, served_model_name or (), settings, config)
