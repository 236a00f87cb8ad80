"""The suite's `arith` family alone. It has no test split here, since the suite's are locked."""

from .sources import Sources
from .splits import Row, Splits

_SPLITS = {"train": "train", "dev": "dev_iid", "deeper": "dev_depth"}


def build(_sources: Sources) -> Splits:
    from prisme_hf.suite.generate import generate_split  # no other task needs the package
    from prisme_hf.suite.splits import SuiteSpec

    spec = SuiteSpec(train_items=100_000)  # of five families
    return {
        name: [
            Row(item["prompt"], item["answer"], item["depth"])
            for item in generate_split(spec, split).items
            if item["family"] == "arith"
        ]
        for name, split in _SPLITS.items()
    }
