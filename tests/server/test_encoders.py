"""Embedding, reranking and classifying over HTTP. The numbers must be those of the same model in Python."""

import base64
import json
import shutil
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import adjudge
from tests.server.bodies import QUESTIONS, assert_refused, on_encoder_routes
from tests.server.gated import GatedServer
from tests.server.mutation import mutated
from tests.server.process import Server, read_response, wait_until
from tests.support.encoders import random_encoder
from tests.support.properties import examples
from tests.support.sentence_folders import TEXTS, pooling, sentence_folder

QUERY = "Why was I charged twice?"
LONG = "please cancel my order " * 100
FLAGS = "--device", "cpu", "--precision", "fp32", "--threads", 1
BODIES = on_encoder_routes(TEXTS)
TEI_ROUTES = "/embed", "/rerank", "/predict", "/"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The embedder does not normalise by itself."""
    root = tmp_path_factory.mktemp("encoders")
    return {
        "embedder": sentence_folder(root / "embedder", pooling(), prompts={"query": "ask: "}),
        "reranker": random_encoder(root / "reranker", labels=["LABEL_0"]),
        "classifier": random_encoder(root / "classifier", labels=["bad", "fair", "good"]),
    }


@pytest.fixture(scope="module")
def local(folders):
    with ExitStack() as stack:
        options = {"device": "cpu", "precision": "fp32", "threads": 1, "allow_truncation": True}
        yield {name: stack.enter_context(adjudge.load(folder, **options)) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def served(small, folders, tmp_path_factory):
    limits = "--queue-cap", 16, "--max-states", 40, "--max-call-tokens", 5000
    with GatedServer(tmp_path_factory.mktemp("gate") / "gate", small, *folders.values(), *FLAGS, *limits) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def lenient(folders, small):
    """It has a key, allows truncation, and has no reranker or classifier."""
    with Server(folders["embedder"], small, *FLAGS, "--api-key", "secret", "--allow-truncation") as server:
        yield server


@pytest.fixture(scope="module")
def client(served):
    import openai

    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="-", max_retries=0) as sdk:
        yield sdk


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def assert_close(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def assert_ranked(pairs, scores):
    """`pairs` are an index and a score each, and must be the best of `scores` in order."""
    assert [index for index, _ in pairs] == np.argsort(-scores, kind="stable")[: len(pairs)].tolist()
    assert_close([score for _, score in pairs], sorted(scores, reverse=True)[: len(pairs)])


def assert_labelled(entries, expected):
    assert [entry["label"] for entry in entries] == list(expected)
    assert_close([entry["score"] for entry in entries], list(expected.values()))


def assert_refused_by(route, response, status, kind, fragment):
    """An error in the route's own shape. `status` and `kind` are TEI's, where the other routes answer 400."""
    if route in TEI_ROUTES or route in ("/tokenize", "/info"):
        assert (response.status, set(response.json)) == (status, {"error", "error_type"}), response.body
        assert response.json["error_type"] == kind and fragment in response.json["error"]
    else:
        assert_refused(response, {422: 400, 424: 400, 429: 503}.get(status, status), fragment)
        assert route == "/v1/embeddings" or fragment in response.json["message"]


def test_the_openai_sdk_gets_unit_vectors_in_both_encodings(client, local, folders):
    expected = local["embedder"].embed(TEXTS)
    tokenizer = Tokenizer.from_file(str(folders["embedder"] / "tokenizer.json"))
    for options in {}, {"encoding_format": "float"}:
        reply = client.embeddings.create(model="embedder", input=TEXTS, **options)
        assert_close([each.embedding for each in reply.data], unit(expected))
        assert ([each.index for each in reply.data], reply.model, reply.model_extra) == ([0, 1, 2, 3], "embedder", {})
        assert reply.usage.total_tokens == sum(len(tokenizer.encode(text)) for text in TEXTS)
    [one] = client.embeddings.create(model="embedder", input=TEXTS[0], dimensions=8, encoding_format="base64").data
    assert_close(np.frombuffer(base64.b64decode(one.embedding), "<f4"), unit(expected[:, :8])[0])


def test_token_ids_must_show_that_they_are_the_models_own(served, local, folders):
    ids = [each.ids for each in Tokenizer.from_file(str(folders["embedder"] / "tokenizer.json")).encode_batch(TEXTS)]
    expected = unit(local["embedder"].embed(TEXTS))
    assert_close([each["embedding"] for each in served.answer("/v1/embeddings", {"input": ids})["data"]], expected)
    assert_close(served.answer("/v1/embeddings", {"input": ids[0]})["data"][0]["embedding"], expected[0])
    assert_refused(served.post("/v1/embeddings", {"input": [ids[0], ids[1][1:-1]]}), 400, "text 2", "LangChain")
    assert_close(served.answer("/embed", {"inputs": [ids[0][1:-1], TEXTS[1], ids[2]]}), expected[:3])


def test_tei_embeds(served, local):
    model = local["embedder"]
    assert_close(served.answer("/embed", {"inputs": TEXTS[0]}), unit(model.embed(TEXTS[:1])))
    body = {"inputs": TEXTS, "normalize": False, "dimensions": 5, "prompt_name": "query"}
    assert_close(served.answer("/embed", body), model.embed([f"ask: {text}" for text in TEXTS])[:, :5])


def test_every_route_ranks_alike(served, local):
    scores = local["reranker"].rerank(QUERY, TEXTS)
    ranks = served.answer("/rerank", {"query": QUERY, "texts": TEXTS, "return_text": True})
    assert_ranked([(each["index"], each["score"]) for each in ranks], scores)
    assert [each["text"] for each in ranks] == [TEXTS[each["index"]] for each in ranks]
    raw = served.answer("/", {"query": QUERY, "texts": TEXTS, "raw_scores": True})
    assert_ranked([(each["index"], 1 / (1 + np.exp(-each["score"]))) for each in raw], scores)
    for route in "/v1/rerank", "/v2/rerank":
        reply = served.answer(route, {"query": QUERY, "documents": TEXTS, "top_n": 3, "topn": 1})
        assert_ranked([tuple(each.values()) for each in reply["results"]], scores)
        assert len(reply["results"]) == 3 and 'did you mean "top_n"' in reply["meta"]["warnings"][0]


def test_a_document_may_be_an_object(served, local):
    documents = [{"title": "Bill", "text": TEXTS[0], "id": 7}, {"text": TEXTS[1]}]
    for fields, texts in (None, TEXTS[:2]), (["title", "text"], [f"title: Bill\ntext: {TEXTS[0]}", "text: ok"]):
        body = {"query": QUERY, "documents": documents, "rank_fields": fields, "return_documents": True}
        results = served.answer("/v1/rerank", body)["results"]
        scores = local["reranker"].rerank(QUERY, texts)
        assert_ranked([(each["index"], each["relevance_score"]) for each in results], scores)
        assert all(each["document"] == {"text": texts[each["index"]]} for each in results)
    assert_refused(served.post("/v1/rerank", {"query": QUERY, "documents": [{"body": "a"}]}), 400, "rank_fields")


def test_predict_reads_a_text_a_pair_or_a_batch(served, local):
    one, pair = local["classifier"].classify([TEXTS[0], (TEXTS[1], TEXTS[2])])
    for inputs, expected in (TEXTS[0], one), (TEXTS[:1], one), (TEXTS[1:3], pair):
        assert_labelled(served.answer("/predict", {"inputs": inputs}), expected)
    batch = served.answer("/predict", {"inputs": [TEXTS[:1], TEXTS[1:3]]})
    for entries, expected in zip(batch, (one, pair), strict=True):
        assert_labelled(entries, expected)
    weights = np.exp([each["score"] for each in served.answer("/predict", {"inputs": TEXTS[0], "raw_scores": True})])
    assert_close(weights / weights.sum(), list(one.values()))
    assert_refused_by("/predict", served.post("/predict", {"inputs": TEXTS}), 422, "Validation", "one pair")


def test_predict_still_decides_and_keeps_its_own_errors(served):
    assert served.answer("/predict", {"state": {"inputs": 1}, "questions": QUESTIONS})["results"][0]["model"] == "small"
    assert_refused(served.post("/predict", {"state": {"inputs": 1}}), 400, "questions")
    assert_refused(served.post("/predict", {"inputs": "a", "questions": QUESTIONS}), 400, '"state" is missing')


def test_tokens_have_byte_offsets(served, folders):
    text = "Café 订单 charged"
    expected = Tokenizer.from_file(str(folders["embedder"] / "tokenizer.json")).encode(text)
    [[first, *own, last]] = served.answer("/tokenize", {"inputs": text})
    assert [each["id"] for each in (first, *own, last)] == expected.ids
    assert first == {"id": expected.ids[0], "text": "[CLS]", "special": True, "start": None, "stop": None}
    assert all(text.encode()[each["start"] : each["stop"]].decode() == each["text"] for each in own)
    assert "".join(each["text"] for each in own) == text.replace(" ", "")
    plain = served.answer("/tokenize", {"inputs": [text, "ok"], "add_special_tokens": False, "prompt_name": "query"})
    assert ["".join(each["text"] for each in row) for row in plain] == ["ask:Café订单charged", "ask:ok"]
    assert served.answer("/tokenize", {"inputs": text, "model": "small"}) != [[first, *own, last]]
    assert_refused_by("/tokenize", served.post("/tokenize", {"inputs": ["a", ""]}), 400, "Empty", "text 2")
    assert_refused_by("/tokenize", served.post("/tokenize", {"inputs": "a " * 5000}), 422, "Validation", "--max-call")


def test_info_describes_each_kind_of_model(served):
    info = served.get("/info").json
    assert info["model_type"] == {"embedding": {"pooling": "mean"}} and info["model_dtype"] == "float32"
    assert (info["model_id"], info["max_client_batch_size"], info["auto_truncate"]) == ("embedder", 40, False)
    words = info["max_input_length"] - 2
    assert [served.post("/embed", {"inputs": "a " * count}).status for count in (words, words + 1)] == [200, 422]
    assert list(served.get("/info?model=reranker").json["model_type"]) == ["reranker"]
    labels = served.get("/info?model=classifier").json["model_type"]["classifier"]
    assert (labels["id2label"]["2"], labels["label2id"]["good"]) == ("good", 2)
    assert_refused_by("/info", served.get("/info?model=small"), 424, "Backend", "small cannot")


@pytest.mark.parametrize("route", BODIES)
def test_an_error_has_its_routes_shape(served, route):
    for texts, fields, *expected in [
        (["a", ""], {}, 400, "Empty", "text 2 is empty"),
        ([], {}, 400, "Empty", "is empty"),
        (["a", LONG], {}, 422, "Validation", "--allow-truncation"),
        (["a"] * 41, {}, 422, "Validation", "--max-states is 40"),
        ([LONG] * 40, {"truncate": True}, 422, "Validation", "--max-call-tokens"),
        (["\ud800"], {}, 422, "Validation", "surrogate"),
        (TEXTS, {"truncate": "yes"}, 422, "Validation", "truncate"),
        (TEXTS, {"model": "small"}, 424, "Backend", "it can only decide"),
        (TEXTS, {"model": "absent"}, 404, "Validation", "embedder, reranker"),
    ]:
        assert_refused_by(route, served.post(route, on_encoder_routes(texts)[route] | fields), *expected)


@pytest.mark.parametrize("route", BODIES)
def test_a_request_may_allow_a_cut_and_is_told_of_it(served, route):
    assert served.post(route, BODIES[route]).headers["x-dropped-tokens"] == "0"
    for flag in "truncate", "allow_truncation":
        response = served.post(route, on_encoder_routes([LONG])[route] | {flag: True})
        dropped = int(response.headers["x-dropped-tokens"])
        assert response.status == 200 and dropped > 0
        if route == "/v1/embeddings":
            assert response.json["usage"]["dropped_tokens"] == dropped
        elif route.startswith("/v"):
            assert response.json["meta"]["warnings"] == [f"{dropped:,} tokens were cut to fit the model"]


def test_a_cut_takes_from_the_side_that_was_asked_for(served, local):
    room = served.get("/info").json["max_input_length"] - 2
    for side, kept in ("Right", "a"), ("left", "b"):
        body = {"inputs": "a " * room + "b " * room, "truncate": True, "truncation_direction": side}
        assert_close(served.answer("/embed", body), unit(local["embedder"].embed([f"{kept} " * room])))
    reply = served.answer("/v2/rerank", {"query": QUERY, "documents": ["a b " * 900], "max_tokens_per_doc": 3})
    assert_close(reply["results"][0]["relevance_score"], local["reranker"].rerank(QUERY, ["a b a"]))


def test_the_key_and_the_servers_own_truncation_hold(lenient, local):
    key = {"Authorization": "Bearer secret"}
    for route, body in (BODIES | {"/tokenize": {"inputs": "a"}}).items():
        if route != "/predict":  # which has not read the body by then
            assert_refused_by(route, lenient.post(route, body), 401, "Validation", "API key")
    assert [lenient.post("/predict", {}).status, lenient.get("/info").status, lenient.get("/").status] == [
        401,
        401,
        200,
    ]
    assert_close(lenient.answer("/embed", {"inputs": LONG}, key), unit(local["embedder"].embed([LONG])))
    assert lenient.post("/embed", {"inputs": LONG, "truncate": False}, key).status == 422
    for route in "/rerank", "/v2/rerank", "/predict":
        assert_refused_by(route, lenient.post(route, BODIES[route], key), 424, "Backend", "it can only embed")
    assert lenient.answer("/v1/noul", {"claim": "It is late."}, key)["model"] == "small"


def test_requests_share_batches_the_queue_and_the_counts(served, local):
    def embed(texts):
        return stack.enter_context(served.begin("/embed", {"inputs": texts}))

    def wait_for(name, value):
        wait_until(lambda: served.metric(f"adjudge_{name}", model="embedder") == value)

    answered, batches = (
        served.metric("adjudge_requests_total", task="embed"),
        served.metric("adjudge_batches_total", model="embedder"),
    )
    with ExitStack() as stack:
        with served.held():
            running = embed(["first"])
            wait_for("batches_total", batches + 1)
            queued, leaving = [embed(TEXTS[:2]), embed(TEXTS[2:])], embed([f"text {n}" for n in range(10)])
            wait_for("queue_depth", 3)
            assert served.metric("adjudge_in_flight") == 16
            for route, body in BODIES.items():
                response = served.post(route, body)
                assert_refused_by(route, response, 429, "Overloaded", "--queue-cap")
                assert response.headers["retry-after"] == "1"
            leaving.close()
            wait_for("queue_depth", 2)
        assert read_response(running).status == 200
        assert_close([row for each in queued for row in read_response(each).json], unit(local["embedder"].embed(TEXTS)))
    wait_for("batches_total", batches + 2)
    assert served.metric("adjudge_batch_rows", model="embedder") == 4
    assert served.metric("adjudge_requests_total", task="embed") == answered + 5
    wait_until(lambda: " POST /embed 499 " in served.log)


@examples(200)
@given(st.sampled_from([*BODIES, "/tokenize"]), st.data())
def test_a_nearly_valid_body_is_never_a_server_error(served, route, data):
    body = mutated(BODIES.get(route, {"inputs": TEXTS}), data)
    assert served.post(route, json.dumps(body)).status in (200, 400, 404, 422)


@pytest.mark.full
def test_bodies_and_replies_fit_the_openapi_document(served):
    import jsonschema

    document = served.get("/openapi.json").json

    def check(value, part):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(value)

    check(served.get("/info").json, document["paths"]["/info"]["get"]["responses"]["200"])
    for texts in TEXTS, [""], [LONG]:
        for route, body in (on_encoder_routes(texts) | {"/tokenize": {"inputs": texts}}).items():
            operation, response = document["paths"][route]["post"], served.post(route, body)
            check(body, operation["requestBody"])
            check(response.json, operation["responses"][str(response.status)])


@pytest.mark.full
def test_coheres_sdk_reranks(served, local):
    import cohere

    scores, request = local["reranker"].rerank(QUERY, TEXTS), {"model": "reranker", "query": QUERY}
    first, second = (sdk(api_key="-", base_url=served.url) for sdk in (cohere.Client, cohere.ClientV2))
    for sdk in first, second:
        reply = sdk.rerank(**request, documents=TEXTS, top_n=2)
        assert_ranked([(each.index, each.relevance_score) for each in reply.results], scores)
        assert len(reply.results) == 2 and reply.meta.tokens.input_tokens > 0 and not reply.meta.warnings
        with pytest.raises(cohere.BadRequestError, match="text 1 is empty"):
            sdk.rerank(**request, documents=[""])
    [result] = first.rerank(**request, documents=[{"text": "ok"}], return_documents=True).results
    assert result.document.text == "ok"


@pytest.mark.full
def test_hugging_faces_client_embeds_and_classifies(served, local, monkeypatch):
    from huggingface_hub import InferenceClient, constants
    from huggingface_hub.errors import HfHubHTTPError

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)  # which would refuse loopback too
    [expected] = local["classifier"].classify(TEXTS[:1])

    def at(path):
        return InferenceClient(served.url + path, provider="hf-inference", token="any")

    for path in "", "/embed":
        assert_close(at(path).feature_extraction(TEXTS), unit(local["embedder"].embed(TEXTS)))
        with pytest.raises(HfHubHTTPError, match="allow truncation"):
            at(path).feature_extraction(LONG)
        assert at(path).feature_extraction(LONG, truncate=True, truncation_direction="left", dimensions=4).shape == (
            1,
            4,
        )
    for path in "", "/predict":
        assert_labelled(at(path).text_classification(TEXTS[0]), expected)
        best = at(path).text_classification(TEXTS[0], top_k=1, function_to_apply="softmax")
        assert_labelled(best, dict(list(expected.items())[:1]))
    with pytest.raises(HfHubHTTPError, match="candidate_labels"):
        at("").zero_shot_classification(TEXTS[0], ["a", "b"])
    assert at("").get_endpoint_info()["model_id"] == "embedder"


@pytest.mark.full
def test_langchain_embeds_text_and_is_told_not_to_send_tiktokens_ids(served, local, monkeypatch, tmp_path):
    import openai
    from langchain_openai import OpenAIEmbeddings

    # LiteLLM ships tiktoken's vocabulary, which tiktoken would otherwise download.
    shipped = Path(find_spec("litellm").origin).parent / "litellm_core_utils/tokenizers"
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(shutil.copytree(shipped, tmp_path / "tiktoken")))
    monkeypatch.setattr("tiktoken.load.read_file", pytest.fail)
    options = {"model": "embedder", "base_url": f"{served.url}/v1", "api_key": "-", "max_retries": 0}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**options).embed_documents(["a", "ok"])
    embeddings = OpenAIEmbeddings(**options, check_embedding_ctx_length=False)
    assert_close(embeddings.embed_documents(TEXTS), unit(local["embedder"].embed(TEXTS)))


@pytest.mark.verify
def test_published_models_give_the_numbers_of_their_own_libraries():
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from transformers import pipeline

    embedder, reranker = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
    classifier = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    with Server(embedder, reranker, classifier, *FLAGS) as server:
        vectors = server.answer("/v1/embeddings", {"input": [*TEXTS, LONG], "truncate": True})["data"]
        ranks = server.answer("/v2/rerank", {"query": QUERY, "documents": TEXTS})["results"]
        labels = server.answer("/predict", BODIES["/predict"])
    expected = SentenceTransformer(embedder, device="cpu").encode([*TEXTS, LONG])
    assert_close([each["embedding"] for each in vectors], expected, 1e-4)
    logits = CrossEncoder(reranker, device="cpu").predict([(QUERY, text) for text in TEXTS])
    order = np.argsort(-logits)
    assert [each["index"] for each in ranks] == order.tolist()
    assert_close([each["relevance_score"] for each in ranks], 1 / (1 + np.exp(-logits[order])), 1e-4)
    for ours, theirs in zip(
        labels, pipeline("text-classification", classifier, device="cpu")(TEXTS, top_k=None), strict=True
    ):
        assert ours == [{"label": each["label"], "score": pytest.approx(each["score"], abs=1e-4)} for each in theirs]
