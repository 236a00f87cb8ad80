from prisme_hf.tasks.partition import partition
from prisme_hf.tasks.sources import read_examples

INSTRUCTION = "Answer from the text. " * 30


def test_the_questions_about_a_passage_stay_in_one_part_whatever_instruction_they_share():
    rows = [
        {"prompt": f"{INSTRUCTION}\n{f'Text {n}. ' * 40}\nQuestion {k}?", "answer": str(n)}
        for n in range(100)
        for k in range(4)
    ]
    examples = read_examples(rows)
    parts = partition(examples)
    assert [len(part) for part in parts.values()] == [280, 40, 40, 40]
    assert sum(len({example.answer for example in part}) for part in parts.values()) == 100
    assert partition(examples[::-1]) == parts


def test_prompts_that_share_no_passage_are_cut_as_earlier_fits_were():
    rows = [{"prompt": f"{INSTRUCTION}\n{f'Text {n}. ' * 40}", "answer": "a"} for n in range(100)]
    examples = read_examples(rows)
    assert partition(examples) == partition(examples, joins_passages=False)
