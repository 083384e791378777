"""Which states go to the English model. The texts are model-written and model-labelled."""

import json

import pytest

from adjudge.decisions.language import EnglishTest
from adjudge.decisions.request import parse_request
from tests.support.recorded import requests

CHARGED = "My card was charged twice for invoice 89715 and both payments have cleared."
ENGLISH = [
    "I want a refund",
    "Where is my parcel?",
    "Please refund the duplicate charge.",
    "Fridge is empty, it's late, and I'm tired.",
    "Cancel my subscription now",
    "THIS IS THE THIRD TIME THAT I HAVE ASKED FOR HELP",
    "José ordered a coffee at the café yesterday and he has still not received it.",
    "The page at https://example.com/de/konto/einstellungen returns error 0x80070057 when I open it.",
    '"Nothing works today," she said (and she was right).',
    json.dumps({"betreff": "Refund", "inhalt": [CHARGED], "nummer": 7}),
]
GERMAN = """Ich will mein Geld zurück|Also bitte stoppen|Wo ist mein Paket|Bitte Konto kuendigen|Mein Login geht nicht
Das Update ist kaputt|Der Server ist down|Server down seit gestern|Die App crasht beim Login im Browser|Was war das
Hi Team, das Passwort Reset funktioniert nicht|Download startet nie|Sorry, falscher Link|Wann kommt der Support Call
Hilfe|Rechnung doppelt bezahlt|Mein Account ist weg|Kein Internet im Home Office|So ein Mist|Ticket bitte canceln"""
SPANISH = """Quiero un reembolso|No funciona el login|Hola|Donde esta mi pedido|Error al pagar|No me gusta
Mi router no conecta a internet|Me dan error total|No tengo internet|El software da error|Necesito ayuda ya
No me deja hacer login|Cancelar mi plan premium|Me cobraron dos veces|¿Y mi paquete?|La app va fatal|No hay stock"""
OTHER = [
    *GERMAN.replace("\n", "|").split("|"),
    *SPANISH.replace("\n", "|").split("|"),
    "Je veux un remboursement",
    "我要退款",
    "Верните мои деньги",
    "",
    "12345 67890",
    f"{CHARGED} Ich will mein Geld sofort zurueck.",
    f"{CHARGED} 我要退款",
    f"{CHARGED} 订单12345还没有到，我要退款",
    f"{CHARGED} " * 100 + "Quiero que me devuelvan el dinero.",
    json.dumps({"customer message about the order": "Wo ist mein Paket", "what the customer has ordered": 3}),
    "[" * 5000,
]


@pytest.fixture(scope="module")
def is_english():
    return EnglishTest()


def test_english_goes_to_the_english_model(is_english):
    tickets = [parse_request(body).state for body in requests("tickets-250")]
    assert [state for state in ENGLISH + tickets if not is_english(state)] == []


def test_nothing_else_does_however_short(is_english):
    assert [state[-80:] for state in OTHER if is_english(state)] == []
