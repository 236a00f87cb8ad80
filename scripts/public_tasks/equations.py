"""Word problems and their equations: MAWPS and ASDiv-A, as merged by Patel et al. 2021."""

import re
from collections.abc import Iterator

from .sources import Repository, Sources
from .splits import Row, Splits, sample_splits

SVAMP = Repository("arkilpatel/SVAMP", "689d7ccac74b9983a2ac7cc3b264f441b99e7c53")
OPERATORS = ("+", "-", "*", "/")
PLACEHOLDER = re.compile(r"number(\d+)")


def build(sources: Sources) -> Splits:
    # The source's `dev` file is the SVAMP challenge set, which serves as the test split.
    return sample_splits(problem_rows(sources, "train"), problem_rows(sources, "dev"))


def problem_rows(sources: Sources, split: str) -> Iterator[Row]:
    for problem in sources.csv(SVAMP, f"data/mawps-asdiv-a_svamp/{split}.csv"):
        numbers = [float(number) for number in problem["Numbers"].split()]
        question = with_numbers(problem["Question"], numbers)
        equation = with_numbers(problem["Equation"], numbers)
        yield Row(f"Problem: {question}\nEquation:", to_infix(equation))


def with_numbers(text: str, numbers: list[float]) -> str:
    return PLACEHOLDER.sub(lambda match: format(numbers[int(match[1])], ".10g"), text)


def to_infix(prefix: str) -> str:
    """For example, `* + 1 2 3` becomes `( 1 + 2 ) * 3`."""
    operands: list[str] = []
    for token in reversed(prefix.split()):
        if token in OPERATORS:
            left = operands.pop()
            right = operands.pop()
            operands.append(f"( {left} {token} {right} )")
        else:
            operands.append(token)
    return operands.pop().removeprefix("( ").removesuffix(" )")
