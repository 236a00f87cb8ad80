"""The sentences that an answer rests on: finding them, ordering them, and every way to ask."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import randomised, read_jsonl, small_tokenizer, tiny_lm, write_jsonl

import prisme_hf
from prisme_hf.data.examples import Example
from prisme_hf.data.prompting import Prompting
from prisme_hf.data.sentences import sentences_of
from prisme_hf.inference.engine import Batch
from prisme_hf.inference.evidence import MAX_SENTENCES, SplitPrompt
from prisme_hf.inference.loading import read_lm
from prisme_hf.inference.occlusion import _search
from prisme_hf.inference.system import Dial, System

STORY = "Cy is in Oslo. Di is with Ed. Al is with Bo. Ed is in Lima. Bo is with Cy. Where is Al?"


def split(text):
    return SplitPrompt.of(text, [bytes([byte]) for byte in text.encode()])


@pytest.fixture(scope="module")
def system():
    tokenizer = small_tokenizer()
    model = randomised(tiny_lm(vocab_size=len(tokenizer)), tuned=())
    return System(model, tokenizer, Prompting(False, (0,), 3))


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("Dr. No met Mr. X in the U.S. Army.  B is left of C. D?", 3),
        ("x = 4; y = x; print y.\nAnswer:", 4),
        ("It is 3.5 m.\r\n\r\nTitle\nMore", 3),
        ("甲在家。乙不在。", 2),
        (" \n", 0),
        ("John F. Kennedy met J. R. R. Tolkien. Roe v. Wade came later.", 2),
        ("Acme Inc. was No. 1 from c. 1900. It bought Bolt Ltd. Sales fell.", 3),
        ("It ended World War I. The peace held.", 2),
        ("Al is in Room B. Bo is in Room C. Cy is left of D. Di is above E. Who?", 5),
        ('He sang "Help!" and said "go." Then (he left.) She stayed.', 3),
        ("By John F.\nKennedy and Dr.\nNo", 3),
    ],
)
def test_where_sentences_end(text, sentences):
    assert len(sentences_of(text)) == sentences


@given(st.text("ab é猫.?;\n", min_size=1, max_size=60))
def test_a_statements_offsets_and_its_tokens_both_spell_it(text):
    tokenizer = small_tokenizer()
    system = System(tiny_lm(), tokenizer, Prompting(False, (0,), 3))
    ids = tokenizer(text + " Why?").input_ids
    split_prompt = SplitPrompt.of(
        text + " Why?", [system._answers.vocabulary.spelled([n]) for n in ids]
    )
    assert len(split_prompt.statements) + len(split_prompt.question) == len(
        sentences_of(text + " Why?")
    )
    for statement, tokens in zip(split_prompt.statements, split_prompt.tokens, strict=True):
        assert text[statement.start : statement.end] == statement.text
        assert tokenizer.decode(ids[tokens.start : tokens.stop]).strip() == statement.text


@given(st.sets(st.integers(0, 499), min_size=1, max_size=MAX_SENTENCES))
def test_the_search_finds_the_needed_sentences_among_many_at_linear_cost(needed):
    read = []

    def log_odds(is_kept):
        read.append(int(is_kept.sum()))
        return is_kept[:, [2 * number for number in needed]].sum(1).float()

    weights = _search([range(2 * n, 2 * n + 2) for n in range(500)], 1001, log_odds)
    assert {number for number, weight in enumerate(weights) if weight} == needed
    assert sum(read) < 80 * 1001


def test_evidence_goes_from_the_question_to_the_answer():
    evidence = split(STORY).evidence([5, 0.1, 4, -3, 6], "Oslo", is_span=False)
    chain = ["Al is with Bo.", "Bo is with Cy.", "Cy is in Oslo."]
    assert [sentence.text for sentence in evidence.sentences] == chain
    assert evidence.span[:3] == ("Oslo", 9, 13)


def test_a_span_is_placed_in_the_sentence_that_mattered_and_as_a_whole_word():
    text = "Bob left. Bo is far. Bo is here. Who is here?"
    evidence = split(text).evidence([9, 0, 0.05], "Bo", is_span=True)
    assert evidence.span.start == text.index("Bo is here")
    assert [sentence.text for sentence in evidence.sentences] == ["Bob left.", "Bo is here."]
    assert split(text).evidence([9, 0, 0], "Bo", is_span=False).span is None


@given(st.lists(st.sampled_from(["Al", "B.", "go.", "c;", "7!", "\n"]), min_size=1), st.data())
def test_any_copied_answer_has_its_offsets_and_its_sentences(words, data):
    start = data.draw(st.integers(0, len(words) - 1))
    answer = " ".join(words[start : start + 4]).strip() or "End"
    text = " ".join(words) + " End. Who?"
    prompt = split(text)
    evidence = prompt.evidence([0] * len(prompt.statements), answer, is_span=True)
    assert text[evidence.span.start : evidence.span.end] == answer
    assert answer in text[evidence.sentences[0].start : evidence.sentences[-1].end]


FACTS = "Al is with Bo. Bo is with Cy. Cy is in Oslo. Di is in Lima."


@pytest.mark.parametrize(
    "prompt",
    [
        f"{FACTS}\nQuestion: Al is in which city\nAnswer:",
        f"{FACTS}\nQ: Al is a man. Where is he?\nA:",
        f"Question: Where is Al?\n{FACTS}\nAnswer:",
        f"{FACTS} Where is Al B. Smith?",
        f"{FACTS}\n\nName Al's city.",
        f"{FACTS}\r\n\r\nwhere is Al",
        FACTS,
    ],
)
def test_the_question_is_never_evidence(prompt):
    assert " ".join(statement.text for statement in split(prompt).statements) == FACTS


def test_a_word_problems_facts_are_evidence_though_it_is_labelled_as_a_question():
    assert len(split(f"Solve it.\nQuestion: {FACTS} Where is Al?\nAnswer:").statements) == 5


def test_evidence_changes_no_answer_and_neighbours_in_a_batch_change_no_evidence(system):
    def ask(prompt):
        ids = system.encode(Example("", prompt, ""))
        return system.ask(ids, Dial("uniform", 3), is_task=True)

    plain = ask(STORY)
    alone, beside = (system.with_evidence(ask(STORY), STORY) for _ in range(2))
    Batch(system.backbone, [plain]).finish()
    Batch(system.backbone, [alone]).finish()
    Batch(system.backbone, [ask("Long ago. " * 3 + STORY), beside]).finish()
    assert plain.ids == alone.ids and system.evidence_of(plain) is None
    assert len(set(alone.weights)) == 5
    torch.testing.assert_close(beside.weights, alone.weights, atol=1e-3, rtol=0)


def test_every_interface_gives_the_same_evidence(prisme, base, tmp_path):
    adapter = tmp_path / "adapter"
    randomised(read_lm(base), "adapter", tuned=()).save_pretrained(adapter)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": STORY}])
    options = ["--evidence", "--max-new-tokens", 2]
    prisme("predict", adapter, "--data", rows, "--out", tmp_path / "out.jsonl", *options)
    (row,) = read_jsonl(tmp_path / "out.jsonl")
    evidence = row["prediction_evidence"]
    assert evidence and all(STORY[s["start"] : s["end"]] == s["text"] for s in evidence)

    (piped,) = prisme_hf.pipeline(adapter)(STORY, evidence=True, max_new_tokens=2)
    assert (piped["evidence"], piped["span"]) == (evidence, row["prediction_span"])
    assert f"1. {evidence[0]['text']}" in prisme("generate", adapter, STORY, *options).out
    trace = prisme_hf.trace(adapter, STORY, max_new_tokens=2)
    assert json.loads(json.dumps(trace.evidence.as_json()))["evidence"] == evidence
    assert f"<li>{evidence[0]['text']}</li>" in trace.html()
    prisme("generate", adapter, STORY, "--evidence", "--budget", 0, refused="budget of at least 1")
