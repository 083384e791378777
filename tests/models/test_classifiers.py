"""Zero-shot NLI classifiers: BART and ModernBERT."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import processors

import adjudge
from adjudge import CheckpointError, TokenBudgetError
from tests.checkpoint.helpers import TICKET, WEIGHTS, answers, edit_json, edit_weights, refused
from tests.decisions.helpers import ask, choice, noul, score
from tests.models.oracles import shares_of, zero_shot
from tests.support.checkpoints import SHAPES, random_encoder, write_tokenizer
from tests.support.recorded import TOLERANCE, lines

THREE, TWO = ["contradiction", "neutral", "entailment"], ["entailment", "not_entailment"]
BART = {"d_model": 48, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 80, "decoder_ffn_dim": 56}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2, "max_position_embeddings": 200}


def write_config(folder, model_type, labels=THREE, **settings):
    """With a tokenizer that frames a pair of texts as the family's own does."""
    tokenizer = write_tokenizer(folder)
    cls, sep, pad = map(tokenizer.token_to_id, ["[CLS]", "[SEP]", "[PAD]"])
    frame = processors.RobertaProcessing if model_type == "bart" else processors.BertProcessing
    tokenizer.post_processor = frame(("[SEP]", sep), ("[CLS]", cls))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": model_type, "vocab_size": tokenizer.get_vocab_size(), "id2label": dict(enumerate(labels))}
    config |= {"bos_token_id": cls, "eos_token_id": sep, "pad_token_id": pad}
    config |= {"decoder_start_token_id": sep, **BART} if model_type == "bart" else SHAPES["tiny"]
    (folder / "config.json").write_text(json.dumps(config | settings))
    return config | settings


def write_by_transformers(folder, dtype="float32", **recipe):
    """Its own initial weights are too small for any answer to depend on the text."""
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification

    write_config(folder, **recipe)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(folder))
    generator = torch.Generator().manual_seed(0)
    for name, values in model.named_parameters():
        mean, spread = (0, 1.5 / values.shape[1] ** 0.5) if values.ndim == 2 else (name.endswith("weight"), 0.1)
        values.data.normal_(mean, spread, generator=generator)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(tmp_path):
    """A ModernBERT classifier that needs no torch."""
    rng = np.random.default_rng(0)
    encoder = random_encoder(rng, write_config(tmp_path, "modernbert"))
    head = {
        "head.dense.weight": (128, 128),
        "head.norm.weight": 128,
        "classifier.weight": (3, 128),
        "classifier.bias": 3,
    }
    weights = {f"model.{name}": values for name, values in encoder.items()}
    weights |= {name: rng.normal(0, 0.3, shape) for name, shape in head.items()}
    save_file({name: values.astype(np.float32) for name, values in weights.items()}, tmp_path / WEIGHTS)
    return tmp_path


@pytest.mark.full
@pytest.mark.parametrize(
    "recipe",
    [
        {"model_type": "bart"},
        {"model_type": "bart", "labels": TWO, "scale_embedding": True, "activation_function": "relu"},
        {"model_type": "bart", "decoder_layers": 1, "decoder_start_token_id": 0, "dtype": "float16"},
        {"model_type": "modernbert"},
        {"model_type": "modernbert", "labels": TWO, "dtype": "bfloat16"},
        {
            "model_type": "modernbert",
            "labels": ["ENTAILMENT", "NEUTRAL", "CONTRADICTION"],
            "classifier_pooling": "mean",
        },
        {"model_type": "modernbert", "labels": TWO, "classifier_pooling": "mean", "local_attention": 16},
        {"model_type": "modernbert", "classifier_bias": True, "norm_bias": True, "classifier_activation": "silu"},
    ],
    ids=str,
)
def test_probabilities_equal_transformers(tmp_path, recipe):
    expected = zero_shot(write_by_transformers(tmp_path, **recipe))
    with adjudge.load(tmp_path, device="cpu", decimals=12, allow_truncation=True) as model:
        for state, max_len in (TICKET["state"], None), ("", None), (["返金 [SEP]"], None), (TICKET["state"] * 2, 200):
            for name, answer in ask(model, state, TICKET["questions"], max_len=max_len).answers.items():
                shares = expected(state, TICKET["questions"][name], max_len)
                assert np.abs(shares_of(answer) - shares).max() <= TOLERANCE
                assert np.ptp(shares) > 10 * TOLERANCE  # or any implementation would pass


@pytest.mark.full
@pytest.mark.parametrize("kept", ["model.shared.weight", "model.decoder.embed_tokens.weight"])
def test_barts_tied_embeddings_load_under_any_of_their_names(tmp_path, kept):
    expected = answers(write_by_transformers(tmp_path, model_type="bart"))
    table = load_file(tmp_path / WEIGHTS)["model.shared.weight"]
    edit_weights(tmp_path, {"model.shared.weight": None, kept: table, "model.encoder.version": np.ones(1, "f4")})
    assert answers(tmp_path) == expected


@pytest.mark.verify
def test_bart_large_mnli_equals_transformers_and_gets_84_of_100_right():
    tickets, repo = lines("tickets-250")[:20], "facebook/bart-large-mnli"
    with adjudge.load(repo, device="cpu", decimals=12) as model:
        results = list(model.decide_many(ticket["request"] for ticket in tickets))
    expected, differences, right = zero_shot(repo), [], 0
    for ticket, result in zip(tickets, results, strict=True):
        for name, question in ticket["request"]["questions"].items():
            ours, theirs = shares_of(result.answers[name]), expected(ticket["request"]["state"], question)
            assert ours.argmax() == theirs.argmax()
            differences.append(np.abs(ours - theirs).max())
            right += (result.answers[name].choice or ours.argmax()) == ticket["expected"][name]
    print(f"largest difference {max(differences):.1e}; {right} of {len(differences)} right")
    assert max(differences) <= TOLERANCE
    assert (right, len(differences)) == (84, 100)


def test_an_option_is_a_hypothesis_and_there_is_no_act_head(folder):
    questions = {
        "a": choice({"late": "by a week", "lost": None}, "It is"),
        "b": score(["late: by a week", "lost"], "It is"),
    }
    with adjudge.load(folder, device="cpu", decimals=17) as model:
        result = model.decide(TICKET["state"], questions)
        parts = [model.decide(TICKET["state"], {"q": noul(f"It is {text}")}) for text in ("late: by a week", "lost")]
    assert shares_of(result.answers["a"]).tolist() == shares_of(result.answers["b"]).tolist()
    assert result.usage.input_tokens == 2 * sum(part.usage.input_tokens for part in parts)
    assert "action" not in result.to_dict()["answers"]["a"]


def test_only_the_state_is_ever_cut(folder):
    state, questions = TICKET["state"], {"q": choice(["a", "a much longer option"])}
    with adjudge.load(folder, device="cpu") as model:
        longest = model.decide(state, {"q": noul("Which? a much longer option")}).usage.input_tokens
        assert not ask(model, state, questions, max_len=longest).usage.truncated
        with refused(TokenBudgetError, "question 'q'", "the state has", f"max_len {longest - 1}", "--allow-truncation"):
            ask(model, state, questions, max_len=longest - 1)
        usage = ask(model, state, questions, max_len=longest - 1, allow_truncation=True).usage
        assert (usage.state_tokens_dropped, usage.truncated_questions) == (1, ["q"])
        with refused(TokenBudgetError, "question 'q'", "instructions and one option", "max_len is 8"):
            ask(model, state, questions, max_len=8, allow_truncation=True)


@pytest.mark.parametrize("negative", ["not_entailment", "Not Entailment", "non-entailment", "CONTRADICTION"])
def test_the_negative_label_has_several_spellings(folder, negative):
    expected = answers(folder)
    edit_json(folder / "config.json", id2label={"2": "Entailment", "1": "neutral", "0": negative})
    assert answers(folder) == expected


@pytest.mark.parametrize(
    ("settings", "fragment"),
    [
        ({"model_type": "albert"}, "does not run 'albert' models"),
        ({"id2label": {"0": "negative", "1": "neutral", "3": "positive"}}, "must name each label from 0 to 2"),
        ({"id2label": {"0": "negative", "1": "positive", "2": "positive"}}, "the label 'positive' twice"),
        ({"architectures": ["ModernBertForTokenClassification"]}, "the head of a 'ModernBertForTokenClassification'"),
        ({"id2label": dict(enumerate(TWO))}, "classifier.weight has shape [3, 128], not [2, 128]"),
        ({"classifier_pooling": "max"}, "classifier_pooling"),
        ({"model_type": "bart"}, "lacks the tensor model.shared.weight"),
        ({"model_type": "bart", "tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"model_type": "bart", "decoder_start_token_id": 2**40}, "decoder_start_token_id"),
        ({"model_type": "bart", "activation_function": "mish"}, "activation_function"),
        ({"model_type": "bart", "is_causal": False}, "is_causal"),
    ],
    ids=str,
)
def test_a_classifier_that_cannot_be_used_is_refused_at_load(folder, settings, fragment):
    edit_json(folder / "config.json", **settings)
    with refused(CheckpointError, fragment):
        adjudge.load(folder)


def test_a_tokenizer_that_cannot_frame_a_pair_is_refused(folder):
    edit_json(folder / "tokenizer.json", post_processor=None)
    with refused(CheckpointError, "tokenizer.json has no template for a pair"):
        adjudge.load(folder)
