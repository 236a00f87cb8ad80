"""Spans of one paragraph: SQuAD (Rajpurkar et al. 2016) and XQuAD's English (Artetxe et al. 2020).

Both files are parts of SQuAD's dev set. No article is in two splits.
"""

from collections.abc import Iterator
from typing import Any

from .sources import Repository, Sources
from .splits import Row, Splits, disjoint, one_line, permuted

SQUAD = Repository("michiyasunaga/squad", "f75c3e5fcaf21ea7a01d2303604dbfcfe5cc568b")
XQUAD = Repository("google-deepmind/xquad", "7d30520c717524000f0d9d2f9c10a069acd9d285")
DEV_ARTICLES = 8


def build(sources: Sources) -> Splits:
    train = sources.json(SQUAD, "data/dev-v2.0.json")["data"]
    train_titles = {article["title"] for article in train}
    xquad = sources.json(XQUAD, "xquad.en.json")["data"]
    unseen = [article for article in xquad if article["title"] not in train_titles]
    splits = {
        "test": span_rows(unseen[DEV_ARTICLES:]),
        "dev": span_rows(unseen[:DEV_ARTICLES]),
        "train": span_rows(train),
    }
    return disjoint(splits, permuted)


def span_rows(articles: list[dict[str, Any]]) -> Iterator[Row]:
    """Without SQuAD 2.0's unanswerable questions."""
    paragraphs = (paragraph for article in articles for paragraph in article["paragraphs"])
    for paragraph in paragraphs:
        context = one_line(paragraph["context"])
        for item in paragraph["qas"]:
            if spans := [one_line(span["text"]) for span in item["answers"]]:
                prompt = f"{context}\nQuestion: {one_line(item['question'])}\nAnswer:"
                yield Row(prompt, spans[0], hops=1, answers=spans)
