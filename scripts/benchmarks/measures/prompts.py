"""Reading prompts: a second question about a document, and rows of very different lengths."""

from dataclasses import replace
from functools import partial
from itertools import groupby

from prisme_hf.data.rows import TokenRows
from prisme_hf.evaluation.generation import batches_of
from prisme_hf.evaluation.latency import synchronised_time
from prisme_hf.inference.engine import Batch
from prisme_hf.inference.prefixes import PrefixCache

from . import Figures, Options, pretrained, summary
from .subjects import BUDGET_4
from .turns import take_turns

QUESTION_TOKENS = 16
ANSWER_TOKENS = 4
LENGTHS = (100, 100, 100, 100, 400, 400, 1000, 2000)
MIXED_LAYERS = 4  # every layer pads alike, so a few show as much as all


def measure(options: Options) -> Figures:
    return _second_question(options) | _mixed_lengths(options)


def _second_question(options: Options) -> Figures:
    system = pretrained.system_on(pretrained.backbone(options))
    length, turns = options.size((2000, 3), (100, 2))
    questions = pretrained.prose(2, QUESTION_TOKENS).tolist()

    def seconds(ids: list[int], prefixes: PrefixCache) -> float:
        started = synchronised_time()
        Batch(system.backbone, [system.ask(ids, BUDGET_4, ANSWER_TOKENS)], prefixes).finish()
        return synchronised_time() - started

    seconds(questions[0], PrefixCache())  # to open the editor's graphs
    ratios = []
    for document in pretrained.prose(turns, length).tolist():
        prefixes = PrefixCache()
        first, second = (seconds(document + question, prefixes) for question in questions)
        ratios.append(second / first)
    label = f"a second question about {length:,} tokens, over the first"
    return {label: summary(ratios)}


def _mixed_lengths(options: Options) -> Figures:
    system = pretrained.system_on(pretrained.backbone(options, MIXED_LAYERS))
    system = replace(system, prompting=replace(system.prompting, max_new_tokens=ANSWER_TOKENS))
    texts = pretrained.prose(len(LENGTHS), max(LENGTHS)).tolist()
    prompts = [text[:length] for text, length in zip(texts, LENGTHS, strict=True)]

    def answer(*groups: list[list[int]]) -> None:
        for group in groups:
            rows = TokenRows.from_pairs([(ids, [0]) for ids in group])
            for some in batches_of(system, rows):  # as `predict` goes through them
                Batch(system.backbone, [system.ask(group[n], BUDGET_4) for n in some]).finish()

    apart = [list(group) for _, group in groupby(prompts, len)]
    works = {"mixed": partial(answer, prompts), "apart": partial(answer, *apart)}
    mixed, grouped = take_turns(works, options.size(6, 2), warm_ups=0).values()
    label = "rows of 100 to 2,000 tokens mixed, over the same in groups of one length"
    return {label: summary(mixed / grouped)}
