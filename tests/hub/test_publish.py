"""The real clients against a mock Hub. They read their settings at import, so they run apart."""

import hashlib
import io
import json
import re
import shutil
from unittest import mock

import pyarrow.parquet
import pytest
import torch
from huggingface_hub import DatasetCard, ModelCard
from mock_hub import FAILING_REPO, READ_TOKEN, WRITE_TOKEN, serving
from support import EDITOR, copy_task, run_program, some_ids
from transformers import AutoModelForCausalLM

import prisme_hf
from prisme_hf.hub.cards import model_card
from prisme_hf.hub.publish import model_files
from prisme_hf.hub.upload import LISTING, stale_files, upload, with_listing


def against(hub, program, tmp_path):
    settings = {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
        "NO_PROXY": "127.0.0.1",
    }
    settings |= {
        "HF_HOME": str(tmp_path / "home"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    return run_program(program, cwd=tmp_path, **settings)


def example_of(card, which=-1):
    return re.findall(r"```python\n(.*?)```", card.decode(), re.DOTALL)[which]


def listing(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


@pytest.fixture(scope="module")
def hub(study, base, tmp_path_factory):
    """A Hub to which a model, an adapter and the suite have been published."""
    folder = tmp_path_factory.mktemp("publisher")
    prisme_hf.fit(base, copy_task(20), folder / "adapter", steps=2, **EDITOR)
    with serving() as hub:
        hub.repos["lab/base"] = listing(base)
        stale = ("model-00001-of-00002.safetensors", "model.safetensors.index.json", "editor.py")
        hub.repos["lab/adapter"] = dict.fromkeys([*stale, "notes.py"], b"earlier")
        hub.repos["lab/adapter"][LISTING] = with_listing(dict.fromkeys(stale, b""))[LISTING]
        hub.private.add("lab/adapter")
        hub.repos |= {name: {"README.md": b"mine"} for name in ("lab/carded", "lab/suite")}
        hub.output = against(hub, f"""
from prisme_hf import PrismeError, push_to_hub
model, done = "{study}/seed-1/prisme", set()
for name in ("lab/model", "lab/model", "lab/carded"):
    push_to_hub(model, name, token="{WRITE_TOKEN}", licence="mit" if name in done else None)
    done.add(name)
push_to_hub(model, "lab/model", token="{WRITE_TOKEN}")
push_to_hub("adapter", "lab/adapter", base_model="lab/base", private=True, token="{WRITE_TOKEN}")
push_to_hub("{study}/data/suite", "lab/suite", token="{WRITE_TOKEN}")
try:
    push_to_hub("adapter", "lab/base", base_model="lab/base", token="{WRITE_TOKEN}")
except PrismeError as error:
    print(error)
for token in (None, "wrong", "{READ_TOKEN}", "{WRITE_TOKEN}"):
    try:
        push_to_hub(model, "lab/model", token=token, private=token == "{WRITE_TOKEN}")
    except PrismeError as error:
        print(error)

import os, sys
from _prisme_entry import main
os.environ["HF_TOKEN"] = "{WRITE_TOKEN}"
sys.argv = ["prisme", "publish", model, "{FAILING_REPO}"]
sys.stdout.flush()
try:
    main()
except SystemExit as stop:
    assert stop.code == 1
""", folder)  # fmt: skip
        yield hub


def test_refusals_name_their_cause(hub):
    for message in (
        "no Hub token",
        "rejected the token",
        "no permission to write to lab/model",
        "is public",
    ):
        assert message in hub.output
    assert hub.private == {"lab/adapter"}


def test_publishing_again_removes_our_stale_files_and_no_others(hub):
    assert [n for n, content in hub.repos["lab/adapter"].items() if content == b"earlier"] == [
        "notes.py"
    ]


def test_a_card_that_we_did_not_write_is_kept_and_our_own_is_replaced(hub):
    assert hub.repos["lab/carded"]["README.md"] == b"mine"
    assert b"A PRISME model" in hub.repos["lab/carded"]["PRISME_CARD.md"]
    assert b"mine" in hub.repos["lab/suite"].values()
    assert "PRISME_CARD.md" not in hub.repos["lab/model"]


def test_a_model_that_we_did_not_publish_is_left_whole(hub, base):
    assert "lab/base holds files that prisme-hf did not publish" in hub.output
    assert hub.repos["lab/base"] == listing(base)


def test_a_publication_with_no_listing_is_replaced_and_never_pruned():
    there = {"config.json": b'{"prisme_format": 1}', "model.safetensors": b"", "editor.py": b""}
    assert stale_files("a/b", set(there), ["config.json", "model.safetensors"], there.get) == []
    with pytest.raises(prisme_hf.PrismeError, match=r"\(model.safetensors\)"):
        stale_files("a/b", set(there), ["config.json", "model-1.safetensors"], there.get)


def test_every_file_that_loading_needs_is_sent(tmp_path):
    needed = {
        "adapter_model.safetensors": "",
        "additional_chat_templates/tool_use.jinja": "",
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["words.Words", null]}}',
        "words.py": "from .pieces import split",
        "pieces.py": "",
        "spiece.model": "",
    }
    for name, text in (needed | {"notes.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert model_files(tmp_path, "lab/base").keys() == needed.keys()


def test_a_refusal_by_the_xet_client_names_its_cause():
    error = ConnectionError("Network error: HTTP status client error (403 Forbidden)")
    with mock.patch("prisme_hf.hub.upload.HfApi") as api:
        api().create_commit.side_effect = error
        with pytest.raises(prisme_hf.PrismeError, match="no permission to write to lab/x"):
            upload({"README.md": b""}, "lab/x", "model", False, "token")


def test_a_failed_upload_commits_nothing(hub):
    assert "nothing was committed" in hub.output.splitlines()[-1]
    assert hub.repos[FAILING_REPO] == {}


def test_a_dry_run_writes_exactly_the_upload_and_nothing_private(hub, prisme, study, tmp_path):
    folder = shutil.copytree(study / "seed-1/prisme", tmp_path / "model")
    for name in ("checkpoint.safetensors", "log.jsonl", "notes.py", ".env"):
        (folder / name).write_text("hf_secret")
    prisme("publish", folder, "lab/model", "--dry-run", "--out", tmp_path / "out")
    assert listing(tmp_path / "out") == hub.repos["lab/model"]
    assert hub.repos["lab/model"]["model.safetensors"] in hub.large_files.values()
    for repo in ("lab/model", "lab/adapter", "lab/suite"):
        for name, content in hub.repos[repo].items():
            assert str(study.parent).encode() not in content and b"hf_secret" not in content, name


def test_model_and_suite_load_where_the_package_is_not_installed(hub, study, tmp_path):
    ids = some_ids(1, 9)
    logits = AutoModelForCausalLM.from_pretrained(study / "seed-1/prisme")(
        ids, budget=4, router="uniform"
    ).logits
    torch.save((ids, logits.detach()), tmp_path / "expected.pt")
    program = f"""
import sys, torch, datasets
sys.modules["prisme_hf"] = sys.modules["peft"] = None
datasets.config.USE_PARQUET_EXPORT = False
{example_of(hub.repos["lab/model"]["README.md"])}
ids, logits = torch.load("expected.pt")
torch.testing.assert_close(model(ids, budget=4, router="uniform").logits, logits)
{example_of(hub.repos["lab/suite"]["README.md"])}
print(sorted(datasets.get_dataset_config_names("lab/suite")))
"""
    output = against(hub, program, tmp_path)
    assert "'id': 'dev_iid-arith-0'" in output and "'dev_template', 'train']" in output


def test_adapter_and_model_load_where_it_is(hub, tmp_path):
    """Streaming comes first: Arrow can abort a process that exits straight after reading one."""
    program = f"""
from prisme_hf.tasks.sources import read_examples
import datasets
datasets.config.USE_PARQUET_EXPORT = False
print(len(read_examples("lab/suite:dev_iid:validation")))
from prisme_hf.data.documents import DocumentSource
source = DocumentSource("lab/suite", "train", "prompt")
print(len(list(source.documents(source.revision(), skip=10))))
{example_of(hub.repos["lab/adapter"]["README.md"], 0)}
{example_of(hub.repos["lab/adapter"]["README.md"])}
from transformers import AutoModelForCausalLM
assert type(AutoModelForCausalLM.from_pretrained("lab/model")) is prisme_hf.PrismeForCausalLM
print(prisme_hf.trace("lab/adapter", "x").router)
"""
    output = against(hub, program, tmp_path)
    assert "columns not used: family; --prompt-template can add them\n20\n590\n" in output
    assert output.endswith("\nvalue\n")


def test_cards_quote_the_runs_own_results(hub, study):
    card = ModelCard(hub.repos["lab/model"]["README.md"].decode())
    rows = json.loads((study / "results.json").read_text())["rows"]
    wanted = ("prisme", 1, "dev_depth", "value")
    (row,) = [r for r in rows if (r["system"], r["seed"], r["split"], r["router"]) == wanted]
    (result,) = [
        r
        for r in card.data.eval_results
        if r.dataset_split == "dev_depth" and "value" in r.metric_name
    ]
    assert result.metric_value == round(row["exact_match"], 4) and card.data.license == "apache-2.0"
    assert ModelCard(hub.repos["lab/adapter"]["README.md"].decode()).data.base_model == "lab/base"


def test_a_card_leaves_out_what_was_not_measured_and_credits_fineweb():
    bare = model_card("lab/m", False, None, None, {}, {})
    assert "model-index" not in bare and "Results" not in bare and "ODC" not in bare
    data = {
        "suite_families": ["bind"],
        "corpus": {"source": "HuggingFaceFW/fineweb-edu", "licence": "ODC-By 1.0"},
    }
    training = {
        "data": data,
        "added_parameters": 1,
        "hardware": "<b>",
        "stages": {"B": {"examples": 1, "complete": False}},
    }
    card = model_card("lab/m", False, None, None, training, {})
    assert "ODC-By" in card and "incomplete" in card and "<b>" not in card


def test_test_configs_are_hashes_until_unsealed(hub, prisme, study, tmp_path):
    sealed = hub.repos["lab/suite"]
    expected = json.loads(sealed["manifest.json"])["splits"]["test_iid"]["sha256"]
    assert expected.encode() in sealed["README.md"] and not any("test" in name for name in sealed)
    here = ["--protocol", tmp_path / "protocol"]
    prisme("protocol", "freeze", "smoke", *here)
    prisme("protocol", "unseal", *here)
    prisme(
        "publish", study / "data/suite", "lab/suite", "--dry-run", "--out", tmp_path / "out", *here
    )
    files = listing(tmp_path / "out")
    assert len(DatasetCard(files["README.md"].decode()).data["configs"]) == 10
    rows = pyarrow.parquet.read_table(io.BytesIO(files["data/test_iid.parquet"])).to_pylist()
    assert (
        hashlib.sha256(
            "".join(json.dumps(row, sort_keys=True) + "\n" for row in rows).encode()
        ).hexdigest()
        == expected
    )
