"""Questions, and checkpoints whose tokenizers differ from the English one."""

import json

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from adjudge.decisions.request import parse_request
from tests.support.checkpoints import SPECIAL_TOKENS, random_laya
from tests.support.recorded import requests


def choice(criteria, instructions="Which?", **more):
    return {"type": "choice", "instructions": instructions, "criteria": criteria, **more}


def score(criteria, instructions="How much?", **more):
    return {"type": "score", "instructions": instructions, "criteria": criteria, **more}


def noul(instructions="Is it so?", **more):
    return {"type": "noul", "instructions": instructions, **more}


def ask(model, /, state, questions, **keys):
    """The result of a request that has other keys, such as `max_len`."""
    (result,) = model.decide_many([{"state": state, "questions": questions, **keys}])
    return result


def words(count, first=0):
    """So many different words."""
    return " ".join(f"w{i}" for i in range(first, first + count))


def wordwise_laya(folder):
    """A token for each word, so that tests can count them by hand. Up to w999 they all differ."""
    vocabulary = {text: i for i, text in enumerate([*SPECIAL_TOKENS.values(), *words(1000).split()])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    random_laya(folder)
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    return folder


def metaspace_laya(folder, **agent):
    """Like the multilingual checkpoint: Metaspace BPE with byte fallback, and a config with the wrong cls_token_id."""
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    draft = Tokenizer(models.BPE())
    draft.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always", split=True)
    reserved = [*specials, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=reserved, show_progress=False)
    draft.train_from_iterator(map(json.dumps, requests("tickets-250")), trainer)
    learned = json.loads(draft.to_str())["model"]
    merges = [tuple(pair) for pair in learned["merges"]]

    tokenizer = Tokenizer(models.BPE(learned["vocab"], merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Replace(" ", "▁"), draft.pre_tokenizer
    tokenizer.add_special_tokens(specials)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "▁▁")])
    ids = {"pad_token_id": 0, "eos_token_id": 1, "sep_token_id": 1, "cls_token_id": 1, "bos_token_id": 2}
    random_laya(folder, encoder={"vocab_size": tokenizer.get_vocab_size(), **ids}, agent=agent)
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    roles = dict(zip(["pad_token", "sep_token", "cls_token", "unk_token", "mask_token"], specials, strict=True))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **roles}
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(config))
    return folder


def token_rows(model, state, questions, **keys):
    """What a loaded model would run for a request."""
    decision = model._decider.prepare(parse_request({"state": state, "questions": questions, **keys}))
    return [row.inputs["ids"].tolist() for row in decision.job.sequences]
