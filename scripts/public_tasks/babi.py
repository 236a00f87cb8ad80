"""The first five bAbI tasks (Weston et al. 2015), whose stories BABILong buries in prose."""

from collections.abc import Iterator
from typing import NamedTuple

from .sources import Repository, Sources
from .splits import Row, Splits, disjoint, shuffled

# A commit of the `babilong-wip` branch, which holds a copy of bAbI 1.2.
BABI = Repository(
    "booydar/recurrent-memory-transformer", "03a4dbcf2ef296945fe557a03d6194b25993eff0"
)
TEST_ROWS = 400


class BabiTask(NamedTuple):
    file_stem: str
    dev_rows: int = 400  # whole stories, which have one question or five


TASKS = {
    "babi1": BabiTask("en-10k/qa1_single-supporting-fact"),
    "babi2": BabiTask("en-10k/qa2_two-supporting-facts"),
    "babi3": BabiTask("en/qa3_three-supporting-facts", dev_rows=100),  # the 1,000-question edition
    "babi4": BabiTask("en-10k/qa4_two-arg-relations"),
    "babi5": BabiTask("en-10k/qa5_three-arg-relations"),
}


def build(task: BabiTask, sources: Sources) -> Splits:
    def read(split: str) -> list[Row]:
        path = f"data/tasks_1-20_v1-2/{task.file_stem}_{split}.txt"
        return list(question_rows(sources.text(BABI, path)))

    pool = read("train")
    splits = {
        "test": read("test")[:TEST_ROWS],
        "dev": pool[: task.dev_rows],
        "train": pool[task.dev_rows :],
    }
    return disjoint(splits, shuffled)


def question_rows(text: str) -> Iterator[Row]:
    """Each question with its story so far. Its hops are the facts that support the answer."""
    story: list[str] = []
    for line in text.splitlines():
        line_number, _, content = line.partition(" ")
        if line_number == "1":
            story.clear()
        match content.split("\t"):
            case [statement]:
                story.append(statement)
            case [question, answer, support]:
                prompt = f"{' '.join(story)}\n{question.strip()}\nAnswer:"
                yield Row(prompt, answer, hops=len(support.split()))
