"""CLUTRR (Sinha et al. 2019): how two people of a family story are related."""

from ast import literal_eval
from collections.abc import Iterator

from .sources import Repository, Sources
from .splits import Row, Splits, disjoint, one_line, shuffled

CLUTRR = Repository(
    "kliang5/CLUTRR_huggingface_dataset", "e5b496941e91abb7c319d2618a3ce96752bc4ab7"
)
# The source's variants, named for the hops that they train on.
UP_TO_FOUR = "gen_train234_test2to10"
UP_TO_THREE = "gen_train23_test2to10"
ROBUST_CLEAN = "rob_train_clean_23_test_all_23"
DEEP_HOPS = range(5, 9)
DEV_ROWS = 400


def build(sources: Sources) -> Splits:
    """Only CLUTRR's test files have deep stories, so `deeper` takes one and `test` another."""
    pool = shuffled(
        row
        for variant in (UP_TO_FOUR, UP_TO_THREE, ROBUST_CLEAN)
        for row in story_rows(sources, variant, "validation")
    )
    deeper = story_rows(sources, UP_TO_THREE, "test")
    test = list(story_rows(sources, UP_TO_FOUR, "test"))
    splits = {
        "train": pool[DEV_ROWS:],
        "dev": pool[:DEV_ROWS],
        "deeper": [row for row in deeper if row.hops in DEEP_HOPS],
        "test": [row for row in test if row.hops in range(DEEP_HOPS.start)],
        "test_deeper": [row for row in test if row.hops in DEEP_HOPS],
    }
    return disjoint(splits, shuffled)


def story_rows(sources: Sources, variant: str, split: str) -> Iterator[Row]:
    for record in sources.csv(CLUTRR, f"{variant}/{split}.csv"):
        story = one_line(record["story"].replace("[", "").replace("]", ""))  # around each name
        person, relative = literal_eval(record["query"])
        hops = int(record["task_name"].partition(".")[2])  # as in "task_1.3"
        prompt = f"{story}\nHow is {relative} related to {person}?\nAnswer:"
        yield Row(prompt, record["target_text"], hops)
