"""Finds the paragraphs that a 2WikiMultihopQA question needs, by the titles that texts mention.

This recovers only the chains whose bridge is named as in its title.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

Corpus = Mapping[str, str]  # paragraphs, by their titles in lower case

NAME_SLOT = "#"
PART_OF_A_NAME = re.compile(r"[A-Z0-9(]")
DIRECTOR_CREDIT = re.compile(r"direct(?:ed|or)\b.{0,70}")


class Evidence(NamedTuple):
    paragraphs: list[str]
    kind: str
    template: str  # the question, with a slot for each title


class Mentions(NamedTuple):
    titles: list[str]
    template: str


def find_evidence(question: str, answer: str, corpus: Corpus) -> Evidence | None:
    """The paragraphs that the question names, and a bridge from each. None if in doubt."""
    named, template = mentions_in(question, corpus)
    if len(named) not in (1, 2) or PART_OF_A_NAME.search(template[1:]):
        return None  # the question names something that the corpus lacks
    if len(named) == 1:
        kind = "bridge"
        bridges = [bridge_to_answer(named[0], answer.lower(), corpus)]
    elif "director" in template:
        kind = "bridge_comparison"
        bridges = [director_of(film, corpus) for film in named]
    else:
        kind = "comparison"
        bridges = []
    if None in bridges:
        return None
    return Evidence([corpus[title] for title in dict.fromkeys(named + bridges)], kind, template)


def mentions_in(question: str, corpus: Corpus) -> Mentions:
    """Longer titles go first, as they may contain shorter ones. Names do not begin lower-case."""
    lowered = question.lower()
    titles = []
    template = question
    for title in sorted(filter(lowered.__contains__, corpus), key=len, reverse=True):
        name = re.compile(rf"(?<!\w)(?![a-z])(?i:{re.escape(title)})(?!\w)")
        if name.search(template):
            titles.append(title)
            template = name.sub(NAME_SLOT, template, count=1)
    return Mentions(titles, template)


def bridge_to_answer(title: str, answer: str, corpus: Corpus) -> str | None:
    """The only article that this one mentions and that holds the answer."""
    candidates = [
        link
        for link in links_in(corpus[title].lower(), title, corpus)
        if link != answer and answer in corpus[link].lower()
    ]
    return candidates[0] if len(candidates) == 1 else None


def director_of(film: str, corpus: Corpus) -> str | None:
    """The first article that is mentioned after "directed" or "director"."""
    match = DIRECTOR_CREDIT.search(corpus[film].lower())
    if match is None:
        return None
    credit = match[0]
    links = links_in(credit, film, corpus)
    return min(links, key=lambda link: credit.index(bare_name(link)), default=None)


def links_in(text: str, own_title: str, corpus: Corpus) -> list[str]:
    """The articles that a text mentions, other than its own and that one's namesakes."""
    return [
        title
        for title in corpus
        if (name := bare_name(title)) in text
        and name != bare_name(own_title)
        and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)
    ]


def bare_name(title: str) -> str:
    """Without a qualifier such as "(film)"."""
    return title.partition(" (")[0]
