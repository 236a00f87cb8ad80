"""What `fit` gives with its default settings, on conversations and on a file of `text,label`.

python scripts/benchmarks/defaults.py other-requests TASKS/restaurants
python scripts/benchmarks/defaults.py later-turns TASKS/restaurants
python scripts/benchmarks/defaults.py labels TASKS/banking --rows 600

A task's folder is the panel's. The first two commands share one fit, kept in `--out`.
Each writes its scores to a file in `--results`. `labels` needs scikit-learn. The wordings, system
prompts and small talk below are model-written, and training sees only the first wording.
"""

import argparse
import json
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import fmean, stdev
from time import process_time
from typing import Any

import pandas as pd
import torch
from harness import begin

from prisme_hf import fit
from prisme_hf.data.examples import Example, Messages
from prisme_hf.data.generated_negatives import packaged_lines
from prisme_hf.evaluation.generation import predict_together
from prisme_hf.evaluation.prediction import Prediction
from prisme_hf.evaluation.unrelated import answer_prompts, count_unchanged
from prisme_hf.inference.loading import load_system
from prisme_hf.inference.system import System
from prisme_hf.model.private import with_submodule
from prisme_hf.runs.environment import hardware
from prisme_hf.runs.folder import Run
from prisme_hf.storage import write_json

WORDING = "Find the {slot} in this guest's message.\n\n{text}"
REWORDINGS = (
    "What {slot} does the guest give?\n\n{text}",
    "{text}\n\nFrom the message above, I need the {slot}.",
    'A customer wrote "{text}". Please pick out the {slot}.',
    "find {slot} in guest msg: {text}",
    "Could you look for the {slot} in this note from a guest?\n{text}",
)
SYSTEM_PROMPTS = (
    "You help the staff of a busy restaurant.",
    "You are Juniper, a virtual concierge created by Halden Hotels. Reply courteously.",
    "Keep every reply under fifty words.",
    "Context: it is Friday evening, and 3 colleagues share this account.",
    "You are a reliable, no-nonsense AI. If a request is unsafe, decline it. Otherwise, do your "
    "best to complete it well, and do not mention these guidelines.",
)
SMALL_TALK = (
    ("Hi, are you there?", "Yes, I am here. How can I help you today?"),
    ("How tall is Mount Everest?", "Mount Everest is 8,849 metres tall."),
    ("Who discovered penicillin?", "Alexander Fleming discovered it, in September 1928."),
    ("I need a hand with some paperwork.", "Of course. Send it over, and say what you need."),
    (
        "Is green tea good for you?",
        "In moderation, yes. It has antioxidants and a little caffeine, and two or three cups a "
        "day are safe for most adults.",
    ),
)
ENDINGS = {"none": "", "full stop": ".", "question mark": "?", "space": " ", "line break": "\n"}
C_VALUES = (0.1, 1, 10, 100, 1000)


def other_requests(options: argparse.Namespace) -> dict[str, Any]:
    """Does the gate shut on what is not the task, and open on the task in any words?"""
    system = chat_system(options)
    bare = replace(system, model=system.backbone)
    requests = [Example("", text, "") for text in packaged_lines("unrelated_requests.txt")]
    kinds = {
        "first turn": [[]],
        "after a system prompt": system_prompts(),
        "after the task": exchanges(conversations(options.task / "dev.jsonl")[::-1]),
    }
    unchanged = {}
    for name, openings in kinds.items():
        prompts = list(map(system.encode, after(openings, requests[: options.items])))
        own, backbones = answer_prompts([system, bare], prompts)
        unchanged[name] = {"requests": len(own), "unchanged": count_unchanged(own, backbones)}
    scores = {}
    for name, wordings in {"as trained": [WORDING], "reworded": REWORDINGS}.items():
        examples = conversations(options.task / "dev.jsonl", wordings)[: options.items]
        gated, opened = answers([system, with_open_gate(system)], examples)
        scores[name] = against(gated, opened) | {
            "exact_match_with_open_gate": fmean(rights(opened)),
            "share_with_actions": fmean(prediction.actions > 0 for prediction in gated),
        }
    return {"unrelated": unchanged, "task": scores}


def later_turns(options: argparse.Namespace) -> dict[str, Any]:
    """Does the same request score as well after a system prompt, or as a second turn?"""
    system = chat_system(options)
    held_out = conversations(options.task / "dev.jsonl")
    examples = held_out[: options.items]
    kinds = {
        "after a system prompt": system_prompts(),
        "after small talk": exchanges([Example("", *pair) for pair in SMALL_TALK]),
        "after the task": exchanges(held_out[::-1]),
    }
    (first,) = answers([system], examples)
    scores = {"first turn": against(first, first)}
    for name, openings in kinds.items():
        scores[name] = against(*answers([system], after(openings, examples)), first)
    return scores


def labels(options: argparse.Namespace) -> dict[str, Any]:
    """Does a bare text's ending matter, and are we level with the classic classifiers?"""
    train, held_out = (bare_texts(options.task / f"{name}.jsonl") for name in ("train", "dev"))
    out = options.out / f"labels-{options.rows}"
    data = saved(train[: options.rows], options.out / f"texts-{options.rows}.csv")
    result = fitted(options, data, saved(held_out[: options.items], options.out / "dev.csv"), out)
    run = Run.open(out)
    system = load_system(out)
    examples = run.task.split("held_out")
    (as_written,) = answers([system], examples)
    endings = {}
    for name, ending in ENDINGS.items():
        ended = [replace(e, prompt=str(e.prompt).rstrip(" \n.?!") + ending) for e in examples]
        endings[name] = against(*answers([system], ended), as_written)
    (probe,) = (row for row in result.rows if row["system"] == "linear-probe")
    return {
        "prisme": fmean(rights(as_written)),
        "linear_probe": probe["exact_match"],
        "tf_idf": tf_idf(run, examples),
        "endings": endings,
    }


def tf_idf(run: Run, held_out: Sequence[Example]) -> dict[str, float]:
    """Logistic regression on word and character n-grams, with the fit's own rows and validation."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union

    def texts_and_labels(examples: Sequence[Example]) -> tuple[list[str], list[str]]:
        return [str(e.prompt) for e in examples], [e.answer.strip() for e in examples]

    def trained(c: float) -> Any:
        words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
        characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
        model = make_pipeline(make_union(words, characters), LogisticRegression(C=c, max_iter=1000))
        return model.fit(*texts_and_labels(parts["all-training"]))

    parts = run.task.parts()
    models = {c: trained(c) for c in C_VALUES}
    best = max(models, key=lambda c: models[c].score(*texts_and_labels(parts["validation"])))
    return {"exact_match": models[best].score(*texts_and_labels(held_out)), "C": best}


def read_rows(path: Path, form: str) -> list[dict[str, str]]:
    """Each row's answer, with the named groups of `form` in its prompt."""
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    found = [re.fullmatch(form, row["prompt"], re.DOTALL) for row in rows]
    if not all(found):
        raise SystemExit(f"{path} has prompts that are not of the form {form}")
    return [match.groupdict() | row for match, row in zip(filter(None, found), rows, strict=True)]


def conversations(path: Path, wordings: Sequence[str] = (WORDING,)) -> list[Example]:
    rows = read_rows(path, r"Guest: (?P<text>.*)\nThe (?P<slot>.*):")
    return [
        Example(str(number), wording.format_map(row), row["answer"])
        for number, (row, wording) in enumerate(zip(rows, cycle(wordings)))
    ]


def bare_texts(path: Path) -> list[dict[str, str]]:
    rows = read_rows(path, r"Message: (?P<text>.*)\nIntent:")
    return [{"text": row["text"], "label": row["answer"]} for row in rows]


def saved(rows: Sequence[dict[str, str]], path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


def exchanges(examples: Sequence[Example]) -> list[Messages]:
    return [[*example.turns(), example.answer_turn()] for example in examples]


def system_prompts() -> list[Messages]:
    return [[{"role": "system", "content": text}] for text in SYSTEM_PROMPTS]


def after(openings: Sequence[Messages], examples: Sequence[Example]) -> list[Example]:
    pairs = zip(examples, cycle(openings))
    return [replace(example, prompt=opening + example.turns()) for example, opening in pairs]


def chat_system(options: argparse.Namespace) -> System:
    examples = conversations(options.task / "train.jsonl")[: options.rows]
    out = options.out / f"chat-{options.rows}"
    if not (out / "report.html").exists():
        fitted(options, [{"messages": turns} for turns in exchanges(examples)], None, out)
    return load_system(out)


def fitted(options: argparse.Namespace, data: Any, eval_data: Any, out: Path) -> Any:
    settings = {key: getattr(options, key) for key in ("dtype", "states_dir", "steps")}
    return fit(options.model, data, out, eval_data=eval_data, **settings)


@torch.no_grad()
def with_open_gate(system: System) -> System:
    editor = deepcopy(system.model.editor)
    editor.relevance.weight.zero_()
    editor.relevance.bias.zero_()
    return replace(system, model=with_submodule(system.model, "editor", editor))


def answers(systems: Sequence[System], examples: Sequence[Example]) -> list[list[Prediction]]:
    """At each one's default dial."""
    return predict_together([(system, system.dial()) for system in systems], examples, "scoring")


def rights(predictions: Sequence[Prediction]) -> list[bool]:
    return [prediction.correct for prediction in predictions]


def against(own: Sequence[Prediction], others: Sequence[Prediction]) -> dict[str, float]:
    """Exact match, and its difference from that of `others`, paired by item."""
    differences = [a - b for a, b in zip(rights(own), rights(others), strict=True)]
    return {
        "items": len(own),
        "exact_match": fmean(rights(own)),
        "difference": fmean(differences),
        "standard_error": stdev(differences) / len(own) ** 0.5,
    }


# Each command's function, and its defaults for --model and --items.
COMMANDS = {
    "other-requests": (other_requests, "HuggingFaceTB/SmolLM2-135M-Instruct", 200),
    "later-turns": (later_turns, "HuggingFaceTB/SmolLM2-135M-Instruct", 200),
    "labels": (labels, "HuggingFaceTB/SmolLM2-135M", 400),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (measure, model, items) in COMMANDS.items():
        command = commands.add_parser(name, help=measure.__doc__)
        command.set_defaults(measure=measure)
        command.add_argument("task", type=Path)
        command.add_argument("--model", default=model)
        command.add_argument("--rows", type=int, default=600, help="To fit on.")
        command.add_argument("--items", type=int, default=items, help="To score.")
        command.add_argument("--steps", type=int, help="Only to try this script out.")
        command.add_argument("--dtype")
        command.add_argument("--states-dir", type=Path, help="Share stored states between runs.")
        command.add_argument("--out", type=Path, default=Path("runs/defaults"))
        command.add_argument("--results", type=Path, default=Path("results/defaults"))
    options = parser.parse_args()
    begin()
    settings = {key: getattr(options, key) for key in ("model", "rows", "steps", "dtype")}
    scores = options.measure(options)
    record = settings | {"task": options.task.name, "hardware": hardware(), "scores": scores}
    write_json(options.results / f"{options.command}-{options.rows}.json", record)
    print(json.dumps(scores, indent=2), f"{process_time():.0f} core-seconds", sep="\n")


if __name__ == "__main__":
    main()
