"""HotpotQA (Yang et al. 2018), pooled from the samples of it that public repositories hold."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .sources import Repository, Sources
from .splits import Splits, one_line, permuted
from .wikipedia import Question, question_splits, titled

RPT = Repository("megagonlabs/RPT", "cf2bc1b1b4edd0318b84179e732ec476c4e20a6e")
AGENT = Repository("Ning-Guo/hotpotqa-agent", "cf23f2a0680a606c5bea334718344f7b8cb45e3c")
BENCH = Repository("leeyeezeee/benchfortir", "e3e577a8dcb51ae22aa8acd0a95ca6e7b8ec6e49")
MAS = Repository("RidenShogunei/HotpotQA-MAS", "80abca2e6af8b8979e7893ddbd5bfbe90157a2be")
KAG = Repository("OpenSPG/KAG", "e1012d39e41900bb9b0d0b01fbd1a2fdd409ee37")
AMOR = Repository("JianGuanTHU/AMOR", "f950e63dd4ad5ab50f85864aefb25a08fe5c71af")
DEV_QUESTIONS = 150


class Paragraph(NamedTuple):
    title: str
    text: str


def build(sources: Sources) -> Splits:
    test_records = sources.json_lines(RPT, "data/hotpotqa/test.jsonl")
    test = {question.text: question for question in map(parse_question, test_records)}
    others = {
        question.text: question
        for question in map(parse_question, pooled_records(sources))
        if question.text not in test and len(question.evidence) >= 2
    }
    pool = permuted(list(others.values()))
    return question_splits(pool[DEV_QUESTIONS:], pool[:DEV_QUESTIONS], list(test.values()))


def pooled_records(sources: Sources) -> Iterator[dict[str, Any]]:
    """For `train` and `dev`. The files' names are their repositories' own splits, not ours."""
    yield from sources.json_lines(RPT, "data/hotpotqa/train.jsonl")
    yield from sources.json_lines(RPT, "data/hotpotqa/dev.jsonl")
    yield from sources.json_lines(AGENT, "data/grpo_val.jsonl")
    yield from sources.json_lines(BENCH, "data/hotpotqa/test.jsonl")
    yield from sources.json_lines(MAS, "data/base/train.jsonl")
    yield from sources.json_lines(MAS, "data/base/val.jsonl")
    yield from sources.json(KAG, "kag/open_benchmark/hotpotqa/data/qa_train.json")
    yield from sources.json_lines(AMOR, "data/hotpotqa/test.json")


def parse_question(record: dict[str, Any]) -> Question:
    needed = supporting_titles(record)
    paragraphs = paragraphs_of(record)
    return Question(
        text=one_line(record["question"]),
        answer=one_line(record["answer"]),
        kind=record["type"],
        evidence=[titled(title, text) for title, text in paragraphs if title in needed],
        distractors=[titled(title, text) for title, text in paragraphs if title not in needed],
    )


# The repositories store a record in different layouts, which the next two functions tell apart.


def paragraphs_of(record: dict[str, Any]) -> list[Paragraph]:
    match record:
        case {"paragraphs": items} | {"docs": items}:
            return [Paragraph(item["title"], item["text"]) for item in items]
        case {"context": {"title": titles, "sentences": bodies}}:
            articles = zip(titles, bodies, strict=True)
        case _:
            articles = record["context"]
    return [Paragraph(title, " ".join(sentences)) for title, sentences in articles]


def supporting_titles(record: dict[str, Any]) -> set[str]:
    match record:
        case {"support_titles": titles} | {"supporting_facts": {"title": titles}}:
            return set(titles)
        case _:
            return {title for title, _sentence_number in record["supporting_facts"]}
