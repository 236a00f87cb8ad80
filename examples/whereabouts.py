"""The tutorial's data: who is with whom, and where the last of them is.

python examples/whereabouts.py stories.csv --rows 2000 --hops 1 2 3
"""

import argparse
import csv
import re
from collections.abc import Sequence
from pathlib import Path
from random import Random

NAMES = (
    "Adam Alice Anna Ben Carl Clara Dan Emma Eric Eva Frank Grace Hugo Ivan Jack Julia Kate Leo "
    "Lucy Maria Mark Nina Omar Paul Rosa Ruth Sam Sara Tom Vera"
)
CITIES = "Berlin Boston Cairo Delhi Dublin Lima London Madrid Oslo Paris Rome Tokyo"
PARTIES = 3  # each as large as the one asked about, so that only following it gives the answer


def story(rng: Random, hops: int, prose: Sequence[str] = ()) -> dict[str, object]:
    """Its facts are scattered among the sentences of `prose`."""
    people = rng.sample(NAMES.split(), PARTIES * hops)
    cities = rng.sample(CITIES.split(), PARTIES)
    facts = [
        f"{one} is with {other}." for one, other in zip(people, people[PARTIES:], strict=False)
    ]
    facts += [f"{one} is in {city}." for one, city in zip(people[-PARTIES:], cities, strict=True)]
    rng.shuffle(facts)
    text = list(prose) or facts
    for fact in facts if prose else ():
        text.insert(rng.randrange(len(text)), fact)
    return {"prompt": f"{' '.join(text)} Where is {people[0]}?", "answer": cities[0], "hops": hops}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--hops", type=int, nargs="+", choices=range(1, 11), default=[1, 2, 3])
    parser.add_argument("--among", type=Path, help="Scatter the facts through this text's opening.")
    parser.add_argument("--words", type=int, default=1000, help="Of that text.")
    options = parser.parse_args()
    words = options.among.read_text("utf-8").split()[: options.words] if options.among else []
    prose = re.findall(r"\S.*?[.;](?= |$)", " ".join(words))
    rng = Random(options.file.name)
    with options.file.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["prompt", "answer", "hops"])
        writer.writeheader()
        writer.writerows(story(rng, rng.choice(options.hops), prose) for _ in range(options.rows))
