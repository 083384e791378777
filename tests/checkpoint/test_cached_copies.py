"""A cached copy counts only if it is whole, whichever tool made it."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from adjudge import CheckpointError, DownloadError
from adjudge.checkpoint.sources.source import locate
from adjudge.loading.families import catalog
from tests.checkpoint.adapters import random_adapter, write_archive
from tests.checkpoint.gguf_files import write_gguf
from tests.checkpoint.helpers import ANY_GGUF, refused
from tests.checkpoint.mock_hub import commit_of, files_of
from tests.support.decoders import random_decider, random_decoder

CONFIG = "decider_config.json"
STORED_LISTING = Path(__file__).parents[1] / "data/stored/listing-1.json"


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    root = tmp_path_factory.mktemp("repos")
    base = random_decoder(root / "base")
    random_adapter(root / "kev", base, base_model_name_or_path="o/base")
    write_archive(root / "kev/head.pt", {"base": "o/base"})
    decider, gguf = files_of(random_decider(root / "decider")), write_gguf(root / "m.gguf").read_bytes()
    beside = {name: decider[name] for name in (CONFIG, "tokenizer.json", "tokenizer_config.json")}
    return {
        "o/base": files_of(base) | {"chat_template.jinja": b"own", "generation_config.json": b"{}"},
        "o/kev": files_of(root / "kev"),
        "o/decider": decider,
        "o/tuned": decider,
        "o/decider-GGUF": beside | {"m-Q8_0.gguf": gguf},
        "o/nested-GGUF": beside | {"Q8_0/m-Q8_0.gguf": gguf},
    }


@pytest.fixture
def mirror(mirror, repos):
    mirror.repos = {repo: dict(files) for repo, files in repos.items()}
    return mirror


def find(source):
    return locate(source, None, ANY_GGUF)


def cache_by_file(hub, repo, *left_out):
    """Fill the cache as transformers and llama.cpp do, which keep no listing. Returns the copy."""
    for name in hub.repos[repo].keys() - set(left_out):
        root = Path(hf_hub_download(repo, name)).parents[name.count("/")]
    hub.sent.clear()
    return root


def cache_as_snapshot(hub, repo, *left_out):
    """Fill the cache as `snapshot_download` does, through which release cfa00c0 filled it."""
    root = cache_by_file(hub, repo, *left_out)
    files = {name: {"size": len(content), "blob_id": "0"} for name, content in hub.repos[repo].items()}
    (root.parents[1] / "trees").mkdir()
    (root.parents[1] / f"trees/{root.name}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    return root


LACKING = [
    ("o/decider", CONFIG),
    ("o/kev", "head.pt"),
    ("o/decider-GGUF", CONFIG),
    ("o/tuned", CONFIG),
    ("o/nested-GGUF", CONFIG),
    ("o/base", "chat_template.jinja"),
]


@pytest.mark.parametrize("cache", [cache_by_file, cache_as_snapshot])
@pytest.mark.parametrize(("repo", "name"), [*LACKING, ("o/decider-GGUF", "tokenizer.json")])
def test_a_partial_copy_gets_the_file_that_it_lacks_and_then_needs_no_hub(mirror, cache, repo, name, caplog):
    cache(mirror, repo, name)
    assert (find(repo).folder / name).read_bytes() == mirror.repos[repo][name]
    assert set(mirror.sent) - mirror.repos["o/base"].keys() <= {name}
    mirror.requests = 0
    assert (find(repo).folder / name).exists() and mirror.requests == 0 and "whole" not in caplog.text


@pytest.mark.parametrize(("repo", "name"), LACKING)
def test_offline_a_copy_that_is_known_to_be_partial_is_refused(mirror, go_offline, repo, name):
    cache_as_snapshot(mirror, repo, name)
    go_offline()
    with refused(DownloadError, f"lacks {name}", "HF_HUB_OFFLINE"):
        find(repo)


@pytest.mark.parametrize(("repo", "name"), LACKING[:3])
def test_offline_a_copy_that_lacks_the_file_of_the_family_in_its_name_is_refused(mirror, go_offline, repo, name):
    cache_by_file(mirror, repo, name)
    go_offline()
    with refused(DownloadError, name, "may not be whole"):
        find(repo)


@pytest.mark.parametrize("cache", [cache_by_file, cache_as_snapshot])
@pytest.mark.parametrize("repo", ["o/base", "o/decider", "o/kev", "o/decider-GGUF", "o/nested-GGUF"])
def test_offline_a_whole_copy_loads_with_a_warning_only_if_it_has_no_listing(mirror, go_offline, cache, repo, caplog):
    for each in {repo, "o/base"}:
        cache(mirror, each)
    go_offline()
    assert find(repo).folder.is_dir()
    assert ("may not be whole" in caplog.text) == (cache is cache_by_file)


def test_offline_a_deciders_gguf_loads_without_the_tokenizer_that_was_not_fetched_before(mirror, go_offline, caplog):
    root = cache_as_snapshot(mirror, "o/decider-GGUF", "tokenizer.json", "tokenizer_config.json")
    go_offline()
    assert find("o/decider-GGUF").file == root / "m-Q8_0.gguf" and "lacks tokenizer.json" in caplog.text


def test_a_stored_listing_shows_what_a_copy_lacks(mirror, go_offline):
    root = cache_by_file(mirror, "o/tuned", CONFIG)
    (root.parents[1] / "adjudge").mkdir()
    shutil.copy(STORED_LISTING, root.parents[1] / f"adjudge/{root.name}.json")
    go_offline()
    with refused(DownloadError, f"lacks {CONFIG}"):
        find("o/tuned")


@pytest.mark.parametrize("damage", [b"", b"\xff", b"[]", b'{"format_version": 2, "files": ["config.json"]}'])
def test_a_listing_that_cannot_be_read_is_asked_for_again(mirror, damage):
    root = find("o/tuned").folder
    (root / CONFIG).unlink()
    (root.parents[1] / f"adjudge/{root.name}.json").write_bytes(damage)
    assert (find("o/tuned").folder / CONFIG).exists()


@pytest.mark.parametrize("failure", [None, (404, {})], ids=["any revision", "only the newest"])
@pytest.mark.parametrize("left_out", [(), (CONFIG,)])
def test_a_copy_of_an_older_commit_is_replaced_only_if_it_is_partial(mirror, failure, left_out):
    old = cache_by_file(mirror, "o/tuned", *left_out)
    mirror.repos["o/tuned"]["README.md"] = b"new"
    mirror.failures["revision"] = failure
    root = find("o/tuned").folder
    assert (root / CONFIG).exists() and (root == old) == (not left_out)
    mirror.requests = 0
    assert (find("o/tuned").folder, mirror.requests) == (root, 0)


def test_a_mirror_that_lists_only_the_newest_commit_gives_a_base_that_is_pinned_to_no_other(mirror, tmp_path):
    def pin(commit):
        head = write_archive(tmp_path / "head.pt", {"base": "o/base", "base_revision": commit})
        mirror.repos["o/kev"]["head.pt"] = head.read_bytes()
        return locate("o/kev", None, catalog(), refresh=True)

    mirror.failures["revision"] = 404, {}
    with refused(DownloadError, "does not have the revision", "HTTP 404"):
        pin("a" * 40)
    assert (pin(commit_of(mirror.repos["o/base"])).folder / "head.pt").exists()


def test_laya_needs_no_listing_but_all_of_its_files(mirror, small, caplog):
    laya = files_of(small)
    mirror.repos["o/laya"] = laya | {f"multilingual/{name}": content for name, content in laya.items()}
    root = cache_by_file(mirror, "o/laya", "multilingual/rl_agent_config.json")
    mirror.requests = 0
    assert (find("o/laya").folder, mirror.requests, caplog.text) == (root, 0, "")
    assert files_of(locate("o/laya", "multilingual", catalog()).folder) == laya


@pytest.mark.parametrize("draft", ["mtp-m-Q4_K_M.gguf", "m-MTP-Q4_K_M.gguf"])
def test_a_cached_draft_does_not_stand_for_its_model(mirror, draft):
    mirror.repos["o/m"] = dict.fromkeys((draft, "m-Q8_0.gguf"), mirror.repos["o/decider-GGUF"]["m-Q8_0.gguf"])
    cache_by_file(mirror, "o/m", "m-Q8_0.gguf")
    assert find("o/m").name == "m-Q8_0"


def test_a_copy_without_the_file_of_an_unknown_family_is_refused_offline_too(mirror, go_offline):
    mirror.repos["o/base"]["schema_config.json"] = b"{}"
    cache_by_file(mirror, "o/base", "schema_config.json")
    for _ in range(2):
        with refused(CheckpointError, "Nimble"):
            find("o/base")
        go_offline()
