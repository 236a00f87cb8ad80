import hashlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support import documents, write_jsonl
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from prisme_hf import PrismeError
from prisme_hf.data import corpus
from prisme_hf.data.corpus import PARTS, CorpusSpec, build_corpus, open_part
from prisme_hf.data.documents import DocumentSource

TEXTS = documents(400)


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    """Shards laid out like FineWeb-Edu's, with repeats across them."""
    folder = tmp_path_factory.mktemp("hub") / "sample" / "10BT"
    folder.mkdir(parents=True)
    for number, texts in enumerate((TEXTS[:250], TEXTS[200:])):
        columns = {
            "text": texts,
            "id": [f"<urn:{n}>" for n in range(len(texts))],
            "score": [3.0] * len(texts),
        }
        pyarrow.parquet.write_table(
            pyarrow.table(columns), folder / f"{number:03}_00000.parquet", 64
        )
    return CorpusSpec(source=str(folder.parents[1]), licence="ODC-By 1.0")


@pytest.fixture(scope="module")
def built(spec, tmp_path_factory):
    build_corpus(folder := tmp_path_factory.mktemp("corpus"), spec, 300)
    return folder


def contents(folder):
    return {
        name: (folder / name).read_bytes()
        for name in ("tokenizer/tokenizer.json", *(f"{p}.bin" for p in PARTS))
    }


def test_documents_are_deduplicated_and_split_by_content(spec, built):
    manifest, tokenizer = (
        build_corpus(built, spec, 300),
        AutoTokenizer.from_pretrained(built / "tokenizer"),
    )
    for part in PARTS:
        expected = [t for t in TEXTS if corpus.part_of(hashlib.sha256(t.encode()).digest()) == part]
        path = built / f"{part}.bin"
        assert (
            tokenizer.decode(np.fromfile(path, "<u2").tolist()).split("<|endoftext|>")[:-1]
            == expected
        )
        assert manifest["parts"][part]["documents"] == len(expected) > 0
        assert manifest["parts"][part]["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert manifest["licence"] == "ODC-By 1.0" and manifest["revision"]
    assert isinstance(open_part(built, "train"), np.memmap)


def test_the_tokenizer_never_sees_held_out_text(spec, tmp_path, monkeypatch):
    seen, train = [], corpus.train_tokenizer
    monkeypatch.setattr(
        corpus, "train_tokenizer", lambda texts, size: seen.extend(texts) or train(seen, size)
    )
    build_corpus(tmp_path, spec, 300)
    assert {corpus.part_of(hashlib.sha256(text.encode()).digest()) for text in seen} == {"train"}


def test_an_interrupted_build_resumes_to_the_same_bytes(spec, built, tmp_path, monkeypatch):
    calls, write_json = [], corpus.write_json

    def fill_the_disk(*arguments):
        calls.append(1)
        if len(calls) == 4:  # tokens are on disk that the record of progress does not know of
            raise OSError("No space left on device")
        write_json(*arguments)

    monkeypatch.setattr(corpus, "BLOCK_CHARACTERS", 15_000)
    monkeypatch.setattr(corpus, "write_json", fill_the_disk)
    with pytest.raises(PrismeError, match="can be resumed: No space"):
        build_corpus(tmp_path, spec, 300)
    with pytest.raises(PrismeError, match="other settings"):
        build_corpus(tmp_path, spec, 301)
    build_corpus(tmp_path, spec, 300)
    assert contents(tmp_path) == contents(built)


@pytest.mark.parametrize("is_parallel", ["true", "false"])
def test_the_worker_count_changes_nothing(spec, built, tmp_path, monkeypatch, is_parallel):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", is_parallel)
    build_corpus(tmp_path, spec, 300)
    assert contents(tmp_path) == contents(built)


def test_jsonl_and_text_files_give_the_same_corpus(built, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"Text": text} for text in TEXTS[:-1]])
    (tmp_path / "b.txt").write_text(TEXTS[-1], "utf-16")
    build_corpus(tmp_path / "out", CorpusSpec(source=str(tmp_path / "?.*")), 300)
    assert contents(tmp_path / "out") == contents(built)


def test_token_ids_wider_than_16_bits(tmp_path):
    words = Tokenizer(models.WordLevel({f"<{number}>": number for number in range(66_000)}, "<1>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<0>")
    tokenizer.save_pretrained(tmp_path / "wide")
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "<65999>"}])
    build_corpus(tmp_path / "out", CorpusSpec(source=str(source)), str(tmp_path / "wide"))
    assert open_part(tmp_path / "out", "train").tolist() == [len(tokenizer) - 1, 0]


def test_the_command_stops_at_max_tokens(prisme, spec, tmp_path):
    prisme(
        "corpus",
        "smoke",
        f"corpus.source={spec.source}",
        "corpus.max_tokens=2000",
        "--out",
        tmp_path,
    )
    assert 1800 < len(open_part(tmp_path / "data/corpus", "train")) < 2300
    prisme("corpus", "smoke", "--out", tmp_path, refused="has no corpus")


def test_a_downloaded_datasets_card_says_which_files_are_a_subsets(tmp_path):
    for name in ("all", "sample"):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "0.jsonl", [{"text": name}])
    entry = "- config_name: {}\n  data_files:\n  - split: train\n    path: {}/*\n".format
    configs = entry("default", "all") + entry("small", "sample")
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert list(DocumentSource(str(tmp_path), "small").documents("")) == ["sample"]
    with pytest.raises(PrismeError, match="choose from: default, small"):
        DocumentSource(str(tmp_path), "large").revision()
