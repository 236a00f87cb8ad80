"""A method that needs nothing of prisme-hf: it answers with the last letter or digit mentioned.

python examples/guess_last_word.py RUN/data/suite guesses.jsonl
prisme eval guesses.jsonl --run RUN --name guess
"""

import json
import re
import sys
from pathlib import Path


def main(suite: Path, out: Path) -> None:
    with out.open("w") as predictions:
        for split in sorted(suite.glob("dev_*.jsonl")):
            for item in map(json.loads, split.read_text().splitlines()):
                guess = re.findall(r"\b\w\b", item["prompt"])[-1]
                print(json.dumps({"id": item["id"], "prediction": guess}), file=predictions)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
