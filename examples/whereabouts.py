"""The tutorial's data: who is with whom, and where the last of them is.

python examples/whereabouts.py stories.csv --rows 2000 --hops 1 2 3
"""

import argparse
import csv
from pathlib import Path
from random import Random

NAMES = (
    "Adam Alice Anna Ben Carl Clara Dan Emma Eric Eva Frank Grace Hugo Ivan Jack Julia Kate Leo "
    "Lucy Maria Mark Nina Omar Paul Rosa Ruth Sam Sara Tom Vera"
)
CITIES = "Berlin Boston Cairo Delhi Dublin Lima London Madrid Oslo Paris Rome Tokyo"
PARTIES = 3  # each as large as the one asked about, so that only following it gives the answer


def story(rng: Random, hops: int) -> dict[str, object]:
    people = rng.sample(NAMES.split(), PARTIES * hops)
    cities = rng.sample(CITIES.split(), PARTIES)
    facts = [
        f"{one} is with {other}." for one, other in zip(people, people[PARTIES:], strict=False)
    ]
    facts += [f"{one} is in {city}." for one, city in zip(people[-PARTIES:], cities, strict=True)]
    rng.shuffle(facts)
    return {"prompt": f"{' '.join(facts)} Where is {people[0]}?", "answer": cities[0], "hops": hops}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--hops", type=int, nargs="+", choices=range(1, 11), default=[1, 2, 3])
    options = parser.parse_args()
    rng = Random(options.file.name)
    with options.file.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["prompt", "answer", "hops"])
        writer.writeheader()
        writer.writerows(story(rng, rng.choice(options.hops)) for _ in range(options.rows))
