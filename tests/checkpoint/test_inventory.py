"""`adjudge list` and `adjudge remove`, on a scratch cache that the hub's own library fills and inspects."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir
from typer.testing import CliRunner

import adjudge
from adjudge.checkpoint.sources.source import locate
from adjudge.cli import app
from adjudge.loading.families import catalog
from tests.checkpoint.adapters import random_adapter
from tests.checkpoint.gguf_files import write_gguf
from tests.checkpoint.mock_hub import commit_of, files_of
from tests.support.decoders import random_decoder

CONFIG = "rl_agent_config.json"


def run(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False).stdout


def listed():
    return {item["name"]: item for item in json.loads(run("list", "--json"))}


def find(source):
    return locate(source, None, catalog())


@pytest.fixture
def cache(mirror, tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def laya(mirror, small):
    """Two revisions that share their weights, and a fork that has the same commit as the older."""
    old = files_of(small)
    mirror.repos = {"o/laya": old | {CONFIG: old[CONFIG] + b"\n"}, "o/laya-fork": old}
    mirror.revisions = {"v1": old}
    find("o/laya-fork")
    mirror.revisions[commit_of(old)] = old
    return find("o/laya@v1").folder, find("o/laya").folder


def test_an_empty_cache_lists_nothing(cache):
    assert (run("list"), listed()) == ("", {})


def test_models_are_listed_with_the_sizes_that_the_hubs_library_finds(laya, cache):
    items = listed()
    sizes = {repo.repo_id: repo.size_on_disk for repo in scan_cache_dir(cache / "hub").repos}
    assert {name: item["bytes"] for name, item in items.items()} == pytest.approx(sizes, abs=1000)  # and the listings
    assert set(items["o/laya"]["revisions"]) == {copy.name for copy in laya}
    assert run("list").splitlines()[1].split()[:3] == ["o/laya", f"{items['o/laya']['bytes'] / 1e6:.1f}", "MB"]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("revision", ["v1", "{}", "{:.8}"])
def test_removing_a_revision_keeps_the_others_and_the_fork(laya, cache, revision, small):
    old, new = laya
    kept = files_of(new), files_of(find("o/laya-fork").folder)
    run("remove", f"o/laya@{revision.format(old.name)}")
    assert not old.exists() and (files_of(new), files_of(find("o/laya-fork").folder)) == kept
    assert not scan_cache_dir(cache / "hub").warnings
    assert len(list(new.parents[1].glob("blobs/*"))) == len(kept[0])
    run("remove", "o/laya@main")
    assert list(listed()) == ["o/laya-fork"]


def test_removing_a_quantization_keeps_the_others_and_other_tools_files(mirror, cache, tmp_path):
    content = write_gguf(tmp_path / "m.gguf").read_bytes()
    mirror.repos["o/m"] = {"m-Q8_0.gguf": content, "m-Q4_0.gguf": content + bytes(32), "README.md": b"mine"}
    [copy] = {Path(hf_hub_download("o/m", name)).parent for name in mirror.repos["o/m"]}
    assert listed()["o/m"]["ggufs"] == ["m-Q4_0", "m-Q8_0"]
    before = listed()["o/m"]["bytes"]
    run("remove", "o/m:q8_0")
    assert set(files_of(copy)) == {"m-Q4_0.gguf", "README.md"} and listed()["o/m"]["bytes"] == before - len(content)


def test_a_damaged_model_is_removed_but_not_what_it_links_to(laya, tmp_path):
    outside = tmp_path / "mine/file"
    outside.parent.mkdir()
    outside.write_text("mine")
    for copy in laya:
        (copy / "file").symlink_to(outside)
        (copy / "folder").symlink_to(outside.parent)
        (copy / "broken").symlink_to("nowhere")
    run("remove", "o/laya@v1", "o/laya")
    assert list(listed()) == ["o/laya-fork"] and outside.read_text() == "mine"


def test_a_wrong_name_removes_nothing_not_even_the_right_ones(laya, cache):
    before = set(cache.rglob("*"))
    for name in "o/lay", "laya", "o", "o/*", "", "..", "huggingface", "o/laya@", "o/laya:", "o/laya@v2", "o/laya:Q8_0":
        with pytest.raises(adjudge.FileError, match="in the cache"):
            run("remove", "o/laya-fork", name)
    assert set(cache.rglob("*")) == before


def test_caches_are_named_after_their_models_and_removed_only_by_their_own_names(laya, cache, tmp_path, caplog):
    adapter = tmp_path / "my adapter"
    random_adapter(adapter, random_decoder(tmp_path / "base"))
    for source in "o/laya", adapter:
        adjudge.load(source, device="cpu", precision="int8").close()
    (cache / "adjudge/modelscope/o/laya").mkdir(parents=True)
    local = [f"int8:{adapter}", f"merged:{adapter}"]
    assert set(listed()) == {"o/laya", "o/laya-fork", "modelscope:o/laya", "int8:o/laya", *local}
    run("remove", "o/laya", "modelscope:o/laya")
    assert set(listed()) == {"o/laya-fork", "int8:o/laya", *local} and "int8:o/laya (" in caplog.text
    run("remove", local[1])
    run("remove", "int8")
    assert list(listed()) == ["o/laya-fork"] and (adapter / "adapter_config.json").exists()


def test_an_entry_is_named_by_its_stored_note_or_else_by_its_key(cache):
    folder = cache / "adjudge/int8"
    folder.mkdir(parents=True)
    for key in "a" * 16, "b" * 16:
        (folder / f"{key}.weights").write_bytes(b"123")
    shutil.copy(Path(__file__).parents[1] / "data/stored/origin-1.json", folder / f"{'a' * 16}.origin")
    assert list(listed()) == [f"int8:{Path('/models/laya')}", f"int8:{'b' * 16}"]
