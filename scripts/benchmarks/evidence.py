"""Whether the evidence holds the statements that an answer needs, and whether it rests on them.

python scripts/benchmarks/evidence.py runs/panel/paths --results results/evidence
python scripts/benchmarks/evidence.py runs/panel/twowiki --tokens 0 --results results/evidence

The fit's rows are buried as `documents.py` buries them. The sentences that a row needs are found by
rule, for two kinds of row: StepGame's stories, and bridge questions over titled paragraphs.
"""

import argparse
import re
from itertools import permutations
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from documents import buried, sentences_of_prose
from harness import begin
from panel_table import markdown, read_tasks

import prisme_hf
from prisme_hf.data.examples import Example
from prisme_hf.data.sentences import sentence_spans, sentences_of
from prisme_hf.inference.loading import load_tokenizer
from prisme_hf.runs.folder import ADAPTER, Run
from prisme_hf.storage import write_json
from prisme_hf.tasks.metrics import span_scores

NAME = re.compile(r"\b[A-Z]\b")


def needed_statements(example: Example, said: str) -> list[str] | None:
    """In the order of the chain. None if they are not known, or a bridge is answered wrongly."""
    if "kind" not in example.fields:
        return shortest_chain(example)
    is_right, _ = span_scores(said, [example.answer])
    return across_the_bridge(example) if is_right and example.fields["kind"] == "bridge" else None


def across_the_bridge(example: Example) -> list[str] | None:
    """A sentence that names another paragraph's subject, and that paragraph's with the answer."""
    *lines, question, _ = str(example.prompt).split("\n")
    paragraphs = {line.split(": ")[0].split(" (")[0].lower(): sentences_of(line) for line in lines}

    def first_with(text: str, sentences: list[str]) -> str | None:
        return next((each for each in sentences if text.strip().lower() in each.lower()), None)

    for named, bridge in permutations(paragraphs, 2):
        link = first_with(bridge, paragraphs[named])
        answer = first_with(example.answer, paragraphs[bridge])
        if named in question.lower() and link and answer:
            return [link, answer]
    return None


def shortest_chain(example: Example) -> list[str] | None:
    """Between the question's two names, which are single capitals."""
    story, question = str(example.prompt).split("\n", 1)
    ends = NAME.findall(question)
    if len(set(ends)) != 2:
        return None
    chains: dict[str, list[str]] = {ends[0]: []}
    for name in (reached := [ends[0]]):
        for statement in sentences_of(story):
            names = NAME.findall(statement)
            for other in (n for n in names if name in names and n not in chains):
                chains[other] = [*chains[name], statement]
                reached.append(other)
    return chains.get(ends[1])


def without(prompt: str, spans: list[tuple[int, int]]) -> str:
    for start, end in sorted(spans, reverse=True):
        prompt = prompt[:start] + prompt[end:].lstrip(" ")
    return prompt


def measure(folder: Path, tokens: int, items: int) -> dict[str, Any]:
    run = Run.open(folder)
    examples = run.task.split(run.task.split_names()[0])[:items]
    prose = sentences_of_prose(load_tokenizer(folder / ADAPTER))
    rng = Random(0)
    prompts = [str(buried(example, prose, tokens, rng).prompt) for example in examples]
    ask = prisme_hf.pipeline(folder / ADAPTER, batch_size=8)
    answers = [answer for (answer,) in ask(prompts, evidence=True)]

    def share_changed(spans: list[list[tuple[int, int]]]) -> float:
        again = ask(list(map(without, prompts, spans)))
        pairs = zip(answers, again, strict=True)
        return fmean(old["generated_text"] != new["generated_text"] for old, (new,) in pairs)

    given = [[(each["start"], each["end"]) for each in answer["evidence"]] for answer in answers]
    others = []
    for prompt, spans in zip(prompts, given, strict=True):
        rest = [span for span in sentence_spans(prompt)[:-2] if span not in spans]
        others.append(rng.sample(rest, min(len(spans), len(rest))))
    quoted = [[each["text"] for each in answer["evidence"]] for answer in answers]
    needed = map(needed_statements, examples, (answer["generated_text"] for answer in answers))
    pairs = [(own, chain) for own, chain in zip(quoted, needed, strict=True) if chain]
    held = [([s for s in own if s in chain], chain) for own, chain in pairs if {*own} >= {*chain}]
    return {
        "rows": len(examples),
        "whose needed sentences are known": len(pairs),
        "sentences given": fmean(map(len, given)),
        "sentences needed": fmean(len(chain) for _, chain in pairs),
        "holds all that are needed (%)": 100 * len(held) / len(pairs),
        "and has them in order (%)": 100 * sum(o in (c, c[::-1]) for o, c in held) / len(pairs),
        "answers changed without it (%)": 100 * share_changed(given),
        "without as many other sentences (%)": 100 * share_changed(others),
    }


def table(results: Path) -> str:
    return markdown(
        {
            f"`{name}`" + f" in {tokens} tokens of prose" * (tokens != "0"): {
                row: f"{figure:.3g}" for row, figure in figures.items()
            }
            for name, task in read_tasks(results).items()
            for tokens, figures in task["lengths"].items()
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fit", type=Path)
    parser.add_argument("--items", type=int, default=100, help="Of the fit's first split.")
    parser.add_argument("--tokens", type=int, nargs="+", default=[500], help="Of prose in a row.")
    parser.add_argument("--results", type=Path, default=Path("runs/evidence"))
    options = parser.parse_args()
    begin()
    lengths = {str(n): measure(options.fit, n, options.items) for n in options.tokens}
    write_json(options.results / f"{options.fit.name}.json", {"lengths": lengths})
    print(table(options.results))


if __name__ == "__main__":
    main()
