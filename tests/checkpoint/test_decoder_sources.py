"""Which GGUF a source means, and which files of a language model are downloaded."""

import json
import shutil

import pytest

from adjudge import CheckpointError
from adjudge.checkpoint.location import Location
from adjudge.checkpoint.sources.layout import pick_gguf
from adjudge.checkpoint.sources.source import locate
from tests.checkpoint.adapters import random_adapter, write_archive
from tests.checkpoint.gguf_files import write_gguf
from tests.checkpoint.helpers import INDEX, NO_DOWNLOAD, edit_json, refused
from tests.checkpoint.hub_user import User
from tests.checkpoint.mock_hub import files_of
from tests.support.commands import adjudge
from tests.support.decoders import random_decoder

BIG = [f"Q8_0/m-Q8_0-{i:05}-of-00002.gguf" for i in (1, 2)]
REPO = [*BIG, *(f"m-{quant}.gguf" for quant in ("Q4_K", "Q4_K_M", "UD-Q4_K_XL", "BF16", "f16")), "mmproj-F16.gguf"]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("q4_k", ["m-Q4_K.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("F16", ["m-f16.gguf"]),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
        *((wanted, BIG) for wanted in ("Q8_0", BIG[1], "m-Q8_0-00001-of-00002.gguf")),
    ],
)
def test_a_quantization_or_a_file_name_picks_one_model(wanted, expected):
    assert pick_gguf("repo", [*REPO, "README.md"], wanted) == expected


WHOLE, SPLIT = "m-q4_k_m.gguf", [f"m-q4_k_m-{i:05}-of-00002.gguf" for i in (1, 2)]
NESTED = [f"Q4_K_M/{name}" for name in SPLIT]


@pytest.mark.parametrize(
    ("present", "wanted", "expected"),
    [
        *(([*SPLIT, WHOLE, "m-q8_0.gguf"], wanted, [WHOLE]) for wanted in (None, "Q4_K_M", "m-q4_k_m", WHOLE)),
        ([*NESTED, WHOLE], None, [WHOLE]),
        ([*SPLIT, WHOLE], SPLIT[1], SPLIT),
        ([*NESTED, WHOLE], SPLIT[0], NESTED),
        ([*SPLIT, "m-q4_k_m-00001-of-00001.gguf"], None, ["m-q4_k_m-00001-of-00001.gguf"]),
        (["m-Q2_K.gguf", "m-Q2_K-00001-of-00002.gguf"], None, ["m-Q2_K.gguf"]),
    ],
)
def test_a_model_that_is_both_whole_and_split_is_one_choice(present, wanted, expected):
    assert pick_gguf("repo", present, wanted) == expected


@pytest.mark.parametrize("kind", ["mtp", "dflash", "eagle3", "dspark", "MTP"])
@pytest.mark.parametrize("pattern", ["{}-m-{}.gguf", "extras/{}-m-{}.gguf", "m-{}-{}.gguf", "{}/m-{}.gguf"])
@pytest.mark.parametrize("quant", ["Q8_0", "Q5_K_M"])
def test_a_draft_is_picked_only_by_its_name(kind, pattern, quant):
    drafts = [pattern.format(kind, each) for each in ("Q4_K_M", quant)]
    present = [*drafts, f"m-{quant}.gguf"]
    assert pick_gguf("repo", present, None) == pick_gguf("repo", present, quant) == present[-1:]
    assert pick_gguf("repo", present, drafts[1]) == drafts[1:]


def test_a_whole_model_may_have_a_drafts_word_in_its_name():
    present = ["m-MTP-Q4_K_M.gguf", "m-MTP-Q8_0.gguf", "mtp-m-Q4_K_M.gguf"]
    assert (pick_gguf("repo", present, None), pick_gguf("repo", present, "q8_0")) == (present[:1], present[1:2])


@pytest.mark.parametrize(
    ("present", "wanted", "fragments"),
    [
        (["mtp-m-Q8_0.gguf"], None, ["only GGUFs that draft for another model"]),
        (["mtp-m-Q8_0.gguf", "m-F16.gguf"], "Q8_0", ["no GGUF file for 'Q8_0'", "colon: 'm-F16'"]),
        (["a/m.gguf", "b/m-00001-of-00002.gguf", "b/m-00002-of-00002.gguf"], None, ["several"]),
        (REPO, "Q5_K_M", ["no GGUF file for 'Q5_K_M'", "'m-Q8_0', 'm-BF16'"]),
        (["a-Q8_0.gguf", "b-Q8_0.gguf", "a-Q2_K.gguf"], None, ["several", "'a-Q8_0', 'b-Q8_0'"]),
        ([f"{i}.gguf" for i in range(50)], None, ["several", "and 38 more"]),
        (["config.json"], "Q8_0", ["has no GGUF file", "leave out ':Q8_0'"]),
    ],
)
def test_an_unclear_choice_lists_what_exists(present, wanted, fragments):
    with refused(CheckpointError, *fragments):
        pick_gguf("repo", present, wanted)


def test_a_gguf_is_found_by_its_path_its_folder_or_its_content(tmp_path):
    first = write_gguf(tmp_path / "m-Q2_K.gguf", split_max_tensors=2)
    (tmp_path / "config.json").write_text("{}")
    for source in first, str(first).replace("00001", "00002"), tmp_path, f"{tmp_path}:q2_k":
        assert locate(source, None, NO_DOWNLOAD) == Location("m-Q2_K", tmp_path, first)
    blob = write_gguf(tmp_path / "sha256-0a1b")
    assert locate(blob, None, NO_DOWNLOAD).file == blob
    with refused(CheckpointError, "no multilingual variant"):
        locate(first, "multilingual", NO_DOWNLOAD)


def test_safetensors_win_over_a_gguf_beside_them(tmp_path):
    file = write_gguf(random_decoder(tmp_path) / "m-F16.gguf")
    assert (locate(tmp_path, None, NO_DOWNLOAD).file, locate(f"{tmp_path}:F16", None, NO_DOWNLOAD).file) == (None, file)


@pytest.mark.parametrize("source", ["m.gguf", "models/m.gguf", "C:\\models\\m.GGUF"])
def test_a_missing_gguf_is_not_looked_for_on_a_hub(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    with refused(CheckpointError, "the file", "does not exist"):
        locate(source, None, NO_DOWNLOAD)


@pytest.fixture(params=["Hugging Face", pytest.param("ModelScope", marks=pytest.mark.full)])
def user(request, tmp_path, hub):
    (tmp_path / "home").mkdir()
    return User(tmp_path / "home", hub, modelscope=request.param == "ModelScope")


def test_only_the_chosen_gguf_is_downloaded_and_then_works_offline(tmp_path, hub, user):
    (tmp_path / "repo/Q8_0").mkdir(parents=True)
    write_gguf(tmp_path / "repo/Q8_0/m-Q8_0.gguf", split_max_tensors=2)
    for quant in "Q4_K_M", "Q4_0":
        write_gguf(tmp_path / f"repo/m-{quant}.gguf", {"name": quant})
    hub.repos["o/m"] = files_of(tmp_path / "repo") | {"config.json": b"{}", "decider_config.json": b"{ }"}
    *names, absent = user.run("locate", "o/m", "o/m:q8_0", "o/m:Q3_K")
    assert names == ["m-Q4_K_M", "m-Q8_0"] and "'m-Q8_0', 'm-Q4_0', 'm-Q4_K_M'" in absent
    assert sorted(hub.sent) == [*BIG, "decider_config.json", "m-Q4_K_M.gguf"]
    hub.requests = 0
    assert (user.run("locate", "o/m", f"o/m:{BIG[0]}"), hub.requests) == (names, 0)


@pytest.mark.parametrize(
    "shard", ["model.safetensors-0000{}-of-00002.safetensors", "model-0000{}-of-000163.safetensors"]
)
def test_shards_of_any_name_come_with_the_optional_files(tmp_path, hub, user, shard):
    folder = random_decoder(tmp_path / "repo", shards=2)
    names = {f"model-0000{i}-of-00002.safetensors": shard.format(i) for i in (1, 2)}
    for old, new in names.items():
        (folder / old).rename(folder / new)
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    edit_json(folder / INDEX, weight_map={tensor: names[file] for tensor, file in places.items()})
    needed = files_of(folder) | {"chat_template.jinja": b"own", "generation_config.json": b'{"eos_token_id": 5}'}
    hub.repos["o/m"] = needed | {"consolidated.safetensors": b"?", "m-F16.gguf": b"?", "vocab.json": b"?"}

    hub.failures["chat_template.jinja"] = 403, {}
    assert "DownloadError" in user.error("locate", "o/m")
    hub.failures.clear()
    assert user.run("locate", "o/m") == ["m"]
    assert set(hub.sent) == needed.keys()
    hub.requests = 0
    assert (user.run("locate", "o/m"), hub.requests) == (["m"], 0)


def test_a_gptq_repository_is_refused_before_its_weights_are_fetched(tmp_path, hub, user):
    hub.repos["o/m"] = files_of(random_decoder(tmp_path / "repo", quantization_config={"quant_method": "gptq"}))
    assert "gptq" in user.error("locate", "o/m") and "model.safetensors" not in hub.sent


def test_pull_checks_a_language_model_and_prints_where_it_is(tmp_path):
    folder = random_decoder(tmp_path / "model")
    assert adjudge("pull", folder).stdout == f"{folder}\n"
    shutil.copy(folder / "config.json", folder / "tokenizer.json")
    done = adjudge("pull", folder)
    assert done.returncode == 1 and "tokenizer.json is damaged" in done.stderr


def test_a_decision_model_comes_with_its_head_and_its_base_at_the_heads_revision(tmp_path, hub, user):
    base, tuned = random_decoder(tmp_path / "base"), tmp_path / "tuned"
    random_adapter(tuned, base, task_type="FEATURE_EXTRACTION")
    write_archive(tuned / "head.pt", {"base": "o/base", "base_revision": "v1"})
    hub.repos = {"o/base": files_of(base), "o/kev": files_of(tuned) | {"training_args.bin": b"?"}}
    hub.repos["o/decider"] = files_of(base) | {"decider_config.json": b"{}"}
    assert user.run("locate", "o/kev", "o/decider") == ["kev", "decider"]
    assert set(hub.sent) == {*files_of(tuned), *hub.repos["o/decider"]}
    assert ("/api/models/o/base/revision/v1" in hub.paths) == (user.hub_name == "Hugging Face")
    hub.requests = 0
    assert (user.run("locate", "o/kev"), hub.requests, user.stderr) == (["kev"], 0, "")


@pytest.mark.full
@pytest.mark.parametrize("user", ["ModelScope"], indirect=True)
def test_modelscope_refuses_unknown_families_and_keeps_older_copies_usable(tmp_path, hub, user):
    folder = random_decoder(user.home / ".cache/adjudge/modelscope/o/old")
    gguf = write_gguf(tmp_path / "m.gguf", {"llama.decision.type": "nimble"}).read_bytes()
    hub.repos = {"o/lev": files_of(folder) | {"lev_release.json": b"{}"}, "o/gguf": {"m.gguf": gguf}}
    lev, nimble, old = user.run("locate", "o/lev", "o/gguf", "o/old")
    assert "Lev" in lev and "'nimble'" in nimble and hub.sent == ["m.gguf"]
    assert old == "old" and "may not be whole" in user.stderr
    hub.repos["o/old"] = files_of(folder) | {"decider_config.json": b"{}"}
    assert user.run("locate", "o/old") == ["old"] and (folder / "decider_config.json").exists()
