"""GSM8K (Cobbe et al. 2021): school problems, whose answer here is the whole worked solution."""

import re
from collections.abc import Iterator

from .sources import Repository, Sources
from .splits import Row, Splits, sample_splits

GSM8K = Repository("openai/grade-school-math", "3101c7d5072418e28b9008a6636bde82a006892c")
CALCULATOR_CALL = re.compile(r"<<.*?>>")


def build(sources: Sources) -> Splits:
    train = solution_rows(sources, "train")
    test = solution_rows(sources, "test")
    return sample_splits(train, test, train_rows=1000, scored_rows=200)


def solution_rows(sources: Sources, split: str) -> Iterator[Row]:
    for problem in sources.json_lines(GSM8K, f"grade_school_math/data/{split}.jsonl"):
        solution = CALCULATOR_CALL.sub("", problem["answer"])
        yield Row(f"Question: {problem['question']}\nAnswer:", solution)
