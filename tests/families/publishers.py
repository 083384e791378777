"""Other people's prompts and readouts for the families on Qwen3.5. Each is imported on use.

Every oracle takes a folder and returns a function from a request to its `Row`s.
"""

import json
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import distribution
from types import ModuleType
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file


class Row(NamedTuple):
    ids: list[int]
    probabilities: Callable[[], dict]  # by question id, in adjudge's order of options. It runs the model


def with_described_options(request):
    """adjudge also takes a list of labels, which the publishers want as labels without descriptions."""
    questions = {name: dict(question) for name, question in request["questions"].items()}
    for question in questions.values():
        if question["type"] == "choice" and isinstance(question["criteria"], list):
            question["criteria"] = dict.fromkeys(question["criteria"])
    return {"state": request["state"], "questions": questions}


def base_labs(folder):
    """onejev's prompt, labels and temperatures. It is causal, so the mask is the publisher's description."""
    from qev.calibrate import Calibration
    from qev.engine import DecisionEngine
    from qev.prompt import DEFAULT_STYLE, LETTERS, render_question
    from qev.schema import SystemOneRequest

    engine = object.__new__(DecisionEngine)
    engine.tokenizer, engine.style, engine.template_kwargs = _tokenizer(folder), DEFAULT_STYLE, {}
    calibration, model = Calibration.load(folder / "calibration.json"), _backbone(folder)
    head = model.embed_tokens.weight.numpy()[engine.tokenizer.convert_tokens_to_ids(list(LETTERS))]

    def row(state, name, question):
        rendered = render_question(name, question)
        prefix, (suffix,) = engine._prefix_and_suffix_ids(state, [rendered])

        def probabilities():
            logits = head[: rendered.n_slots] @ _hidden(model, prefix + suffix, len(prefix))[-1]
            shares = _softmax(logits / calibration.temperature(rendered.kind, rendered.n_slots))
            return {name: shares[::-1] if rendered.kind == "noul" else shares}

        return Row(prefix + suffix, probabilities)

    def rows(request):
        parsed = SystemOneRequest.model_validate(with_described_options(request))
        return [row(parsed.state, *item) for item in parsed.questions.items()]

    return rows


def d3(folder):
    prompt, (encode, codes, read) = _mlx("models.d3.prompt"), _code_readout(folder, "Qwen2Tokenizer")

    def rows(request):
        state, questions = _mlx_request(request)
        texts = {name: prompt.render(state, question, codes) for name, question in questions.items()}
        return [read(encode(text), {name: questions[name]}, [-1]) for name, text in texts.items()]

    return rows


def pplx_12(folder):
    joint, (encode, codes, read) = _mlx("models.pplx.joint"), _code_readout(folder)
    escaped, (marker,) = joint.escaped_tokens(folder), encode(joint.MARKER)

    def rows(request, max_len=32_768):
        state, questions = _mlx_request(request)

        def tokens(names):
            return encode(joint.render(state, [questions[name] for name in names], codes, escaped))

        return [
            read(ids, {name: questions[name] for name in names}, np.flatnonzero(np.equal(ids, marker)))
            for names, ids in joint.plan(list(questions), tokens, len, max_len)
        ]

    return rows


def pplx_13(folder):
    """No package builds this layout. It is written out here, with mlx-decision's options and escapes for v1.2."""
    joint, (encode, codes, read) = _mlx("models.pplx.joint"), _code_readout(folder)
    escaped = [*_tokenizer(folder).all_special_tokens, "<|fim_middle|>", "<|fim_suffix|>"]
    system = joint.SYSTEM.replace("numbered ", "")

    def row(state, name, question):
        first = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\nState:\n{joint.escape(state, escaped)}"
        texts = joint.options(question)[1]
        lines = [f"{code}: {joint.escape(text, escaped)}" for code, text in zip(codes, texts, strict=False)]
        instructions = joint.escape(question.instructions or joint.DEFAULT_INSTRUCTIONS, escaped)
        second = "\n".join(["Question:", instructions, "Options:", *lines])
        return read(encode(first + "<|fim_middle|>") + encode(second + "<|fim_suffix|>"), {name: question}, [-1])

    def rows(request):
        state, questions = _mlx_request(request)
        return [row(state, *item) for item in questions.items()]

    return rows


def clef(folder):
    """The publisher's own module, as clef-finetune carries it."""
    import torch
    from clef_finetune.jsm import load_jsm
    from safetensors.torch import load_file

    from tests.models.oracles import causal_lm

    code, tokenizer = load_jsm(), _tokenizer(folder)
    head = code.JointSchemaHead(**json.loads((folder / "joint_head_config.json").read_text()))
    head.load_state_dict(load_file(folder / "joint_head.safetensors"))
    model = code.ClefModel(causal_lm(folder), head).eval().requires_grad_(False)

    def rows(request, max_len=16_384):
        request = with_described_options(request)
        record = code.encode_record(tokenizer, request, max_len)

        def probabilities():
            found = {}
            (logits,) = model(code.collate_records([record], 0, torch.device("cpu")))
            for field, own in zip(record.questions, logits, strict=True):
                shares = dict(zip(field.option_ids, _softmax(own.numpy()), strict=True))
                question = request["questions"][field.question_id]
                keys = {"noul": ["false", "true"], "score": shares}.get(question["type"]) or question["criteria"]
                found[field.question_id] = [shares[key] for key in keys]
            return found

        return [Row(list(record.input_ids), probabilities)]

    return rows


def kev(folder):
    """The publisher's own loader, prompt and model, as ollajev carries them."""
    from ollajev._vendor.kev import api, checkpoint, model

    tokenizer, official = checkpoint.Checkpoint(folder).load("cpu")
    official.requires_grad_(False)

    def rows(request):
        record, _ = api.to_record(api.SystemOneRequest.model_validate(with_described_options(request)))
        encoded = model.admit(official, tokenizer, record)
        start, _, branches = model.rows_of(encoded)
        shares = cache(
            lambda: dict(zip(request["questions"], (each.numpy() for each in official.probs(encoded)), strict=True))
        )
        return [Row(start + branch["ids"], shares) for branch in branches]

    return rows


ORACLES = {"base-labs": base_labs, "d3": d3, "pplx-decider-v1.2": pplx_12, "pplx-decider-v1.3": pplx_13, "clef": clef}


def _tokenizer(folder, name="AutoTokenizer"):
    import transformers

    return getattr(transformers, name).from_pretrained(folder)


def _backbone(folder):
    import torch
    from transformers import AutoConfig, Qwen3_5TextModel

    config = AutoConfig.from_pretrained(folder, attn_implementation="sdpa")
    model, stored = Qwen3_5TextModel(config), load_file(folder / "model.safetensors")
    own = {name.split(".", 1)[1]: torch.tensor(stored[name]) for name in stored if not name.startswith("visual.")}
    model.load_state_dict(own)
    return model.eval().requires_grad_(False)


def _hidden(model, ids, first_block=0):
    """The softmax layers see everything, but for the first block's tokens, which see only each other."""
    import torch

    sees = torch.ones(1, 1, len(ids), len(ids), dtype=torch.bool)
    sees[..., :first_block, first_block:] = False
    masks = {"full_attention": sees, "linear_attention": None}
    return model(input_ids=torch.tensor([ids]), attention_mask=masks, use_cache=False).last_hidden_state[0].numpy()


def _code_readout(folder, tokenizer_class="AutoTokenizer"):
    config, tokenizer = json.loads((folder / "decision_config.json").read_text()), _tokenizer(folder, tokenizer_class)
    model, weight = _backbone(folder), load_file(folder / "readout.safetensors")["weight"]

    def read(ids, questions, places):
        def probabilities():
            logits = _hidden(model, ids)[places] @ weight.T / config["temperature"]
            counts = [2 if each.type == "noul" else len(each.criteria) for each in questions.values()]
            return {name: _softmax(own[:n]) for name, own, n in zip(questions, logits, counts, strict=True)}

        return Row(ids, probabilities)

    return lambda text: tokenizer.encode(text, add_special_tokens=False), config["codes"], read


def _mlx_request(request):
    parsed = _mlx("types").Request.model_validate(with_described_options(request))
    return parsed.state, parsed.questions


@cache
def _mlx(name):
    """One of mlx-decision's modules, without its packages' start-up, which needs MLX, or its syntax of Python 3.12."""
    root = distribution("mlx-decision").locate_file("mlx_decision")
    for package in "", ".models", ".models.d3", ".models.pplx":
        module = sys.modules.setdefault(f"mlx_decision{package}", ModuleType(f"mlx_decision{package}"))
        module.__path__ = [str(root.joinpath(*package.split(".")))]
    source = root.joinpath(*name.split(".")).with_suffix(".py").read_text("utf-8")
    module = sys.modules.setdefault(f"mlx_decision.{name}", ModuleType(f"mlx_decision.{name}"))
    if not hasattr(module, "__builtins__"):
        module.__package__ = module.__name__.rpartition(".")[0]
        exec(source.replace("def plan[T](", "T = object\ndef plan("), vars(module))
    return module


def _softmax(logits):
    weights = np.exp(np.float64(logits) - np.max(logits))
    return weights / weights.sum()
