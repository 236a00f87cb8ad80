"""BANKING77 (Casanueva et al. 2020) and RESTAURANTS-8K (Coope et al. 2020), both from PolyAI."""

from collections.abc import Iterator

from .sources import Repository, Sources
from .splits import Row, Splits, one_line, sample_splits

POLYAI = Repository("PolyAI-LDN/task-specific-datasets", "57ec275d8078af65b7731c2a98be812d844a6d6b")


def build_banking(sources: Sources) -> Splits:
    return sample_splits(intent_rows(sources, "train"), intent_rows(sources, "test"))


def build_restaurants(sources: Sources) -> Splits:
    return sample_splits(slot_rows(sources, "train_0"), slot_rows(sources, "test"))


def intent_rows(sources: Sources, split: str) -> Iterator[Row]:
    for message in sources.csv(POLYAI, f"banking_data/{split}.csv"):
        intent = message["category"].lower().removesuffix("?").replace("_", " ")
        yield Row(f"Message: {one_line(message['text'])}\nIntent:", intent)


def slot_rows(sources: Sources, split: str) -> Iterator[Row]:
    """A row for each slot that a guest's turn fills."""
    for turn in sources.json(POLYAI, f"span_extraction/restaurant8k/{split}.json"):
        said = turn["userInput"].get("text", "")
        for label in turn.get("labels", ()):
            slot = label["slot"].replace("_", " ")
            start = label["valueSpan"].get("startIndex", 0)  # the source leaves out a zero
            end = label["valueSpan"]["endIndex"]
            if value := one_line(said[start:end]):
                yield Row(f"Guest: {one_line(said)}\nThe {slot}:", value)
