"""Requests that several tests send."""

from tests.support.recorded import lines, requests

TICKETS = requests("tickets-250")
OFFICIAL = lines("official/tickets-250.tiny")

STATE = "Fridge is empty, it's late, and I'm tired."
DINNER = "What should I do for dinner tonight?"
OPTIONS = ["order delivery", "cook pasta", "skip dinner"]
TOO_LATE = "Is it too late to start cooking?"

QUESTIONS = {
    "dinner": {"type": "choice", "instructions": DINNER, "criteria": dict.fromkeys(OPTIONS)},
    "too_late": {"type": "noul", "instructions": TOO_LATE},
}
DECISIONS_QUESTIONS = [
    {"type": "choice", "name": "dinner", "instructions": DINNER, "choices": [{"value": each} for each in OPTIONS]},
    {"type": "predicate", "name": "too_late", "instructions": TOO_LATE},
]


def on_every_route(state=STATE, **controls):
    """A valid body for each decision route."""
    bodies = {
        "/v1/systemone": {"state": state, "questions": QUESTIONS},
        "/v1/systemone/batch": {"states": [state], "questions": QUESTIONS},
        "/predict": {"state": state, "questions": QUESTIONS},
        "/v1/decisions": {"input": state, "questions": DECISIONS_QUESTIONS},
        "/v1/choice": {"state": state, "question": DINNER, "options": OPTIONS},
        "/v1/score": {"state": state, "question": DINNER, "levels": OPTIONS},
        "/v1/noul": {"state": state, "claim": TOO_LATE},
        "/v1/chat/completions": {"state": state, "messages": [{"role": "user", "content": DINNER}], "options": OPTIONS},
    }
    return {route: body | controls for route, body in bodies.items()}


ROUTES = list(on_every_route())


def on_encoder_routes(texts):
    """A body for each route that embeds, reranks or classifies."""
    cohere = {"query": DINNER, "documents": texts}
    return {
        "/v1/embeddings": {"input": texts},
        "/v1/rerank": cohere,
        "/v2/rerank": cohere,
        "/embed": {"inputs": texts},
        "/rerank": {"query": DINNER, "texts": texts},
        "/predict": {"inputs": [[text] for text in texts]},
        "/": {"inputs": texts},
    }


def assert_refused(response, status, *fragments):
    """The one shape of an error, with a message that names the cause."""
    assert response.status == status, response.body
    error = response.json["error"]
    assert set(error) == {"type", "message", "code", "param", "status"}
    assert (error["status"], response.json["detail"]) == (status, error["message"])
    for fragment in fragments:
        assert fragment in error["message"]
    return error


def official_fields(answers):
    """Answers as the official runtime gives them in process."""
    return {name: {k: v for k, v in answer.items() if k != "x_jev_confidence"} for name, answer in answers.items()}
