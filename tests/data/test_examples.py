# ruff: noqa: RUF001 - Turkish letters and typographic quotes are what is tested
import csv
import gzip
import io
import json
import lzma
import zipfile

import datasets
import pyarrow.parquet
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import small_tokenizer, write_jsonl

from prisme_hf import PrismeError
from prisme_hf.data.columns import Columns
from prisme_hf.data.examples import Example
from prisme_hf.data.prompting import Prompting, require_within_context
from prisme_hf.data.text import decode
from prisme_hf.tasks.partition import partition
from prisme_hf.tasks.sources import read_examples

PAIRS = [
    ("Agent?", "007"),
    ("Price, in €?", "1.50"),
    ("Café; open?", "NA"),
    ('Say "it"\nnow', "None"),
]
EXPECTED = [(prompt, f" {answer}") for prompt, answer in PAIRS]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(header=("prompt", "answer"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def read(tmp_path, name, content, **columns):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(e.prompt, e.answer) for e in read_examples(tmp_path / name, Columns(**columns))]


SPELLINGS = {
    "clean.csv": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.tsv": table(delimiter="\t").encode("utf-16"),
    "windows.csv": table().replace("\n", "\r\n"),
    "joined.csv": table(rows=PAIRS[:1]).encode("utf-8-sig")
    + table(("PROMPT", "Answer"), PAIRS[1:2], quoting=csv.QUOTE_ALL).encode("utf-8-sig")
    + table(("answer", "prompt"), [pair[::-1] for pair in PAIRS[2:]]).encode(),
    "joined16.csv": table(rows=PAIRS[:2]).encode("utf-16") + table(rows=PAIRS[2:]).encode("utf-16"),
    "index.csv": table(("", "", "prompt", "answer", ""), [(0, 1, *pair, "x") for pair in PAIRS]),
    "keyed.json": json.dumps({f"q{n}": row for n, row in enumerate(ROWS)}),
    "pandas.json": json.dumps({k: dict(enumerate(row[k] for row in ROWS)) for k in ROWS[0]}),
    "semicolons.csv": table(delimiter=";"),
    "header.CSV": table((" Question ", "ANSWER")),
    "blank.csv": "\n" + table(rows=[PAIRS[0], (), ("", ""), *PAIRS[1:]]) + "\n\n",
    "title.csv": "My examples, December\n\n" + table(),
    "titles.csv": "A title\n" * 20 + table(),
    "utf32.csv": table().encode("utf-32"),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "rows.csv.gz": gzip.compress(table().encode()),
    "rows.jsonl.xz": lzma.compress(LINES.encode()),
    "indented.jsonl": "".join(json.dumps(row, indent=1) for row in ROWS),
    "clean.jsonl": LINES,
    "utf16.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "list.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_reads_like_the_clean_file(tmp_path, name):
    assert read(tmp_path, name, SPELLINGS[name]) == EXPECTED


def test_parquet_datasets_and_named_columns(tmp_path):
    (tmp_path / "repo").mkdir()
    datasets.Dataset.from_list(ROWS).to_parquet(path := tmp_path / "repo" / "train.parquet")
    for source in (path, path.parent, ROWS):
        assert [(e.prompt, e.answer) for e in read_examples(source)] == EXPECTED
    assert read(tmp_path, "a.csv", table(("In", "Out")), prompt="in", answer="out") == EXPECTED


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a\ufeff"), min_size=1))
@example("\x91")
@example("¿¡Qué!? “é”")
def test_valid_utf_8_is_never_taken_for_anything_else(text):
    assert decode(text.encode(), "a.txt") == text


@pytest.mark.parametrize(
    ("encoding", "prompt", "answer"),
    [
        ("cp1251", "Где моя новая карта", "карта"),
        ("cp1252", "the “CAFÉ”, s’il vous plaît", "Zoë"),
        ("mac-roman", "Où est ma carte", "reçu"),
        ("gbk", "我的卡在哪里", "卡片"),
        ("cp1250", "Chcę zamknąć konto, bo może być za późno", "opłata"),
        ("cp1250", "Gdzie jest moja karta i jaka jest opłata", "karta"),
        ("cp1254", "Kartım nerede, şifremi değiştirmek istiyorum", "kart"),
        ("cp1250", "Chci zrušit účet", "karta"),
        ("cp932", "私のカードはどこですか", "カード"),
    ],
)
def test_another_code_page_is_refused_until_it_is_named(tmp_path, encoding, prompt, answer):
    content = table(("prompt", "completion"), [(prompt, answer)])
    with pytest.raises(
        PrismeError, match=rf"a\.csv, line 2: the byte .*UTF-8.*--encoding.*{encoding}"
    ):
        read(tmp_path, "a.csv", content.encode(encoding))
    for saved in (content.encode(encoding), content):
        assert read(tmp_path, "a.csv", saved, encoding=encoding) == [(prompt, answer)]


def test_a_workbooks_numbers_keep_their_zeros_and_their_digits(tmp_path):
    cells = [(7, 1), (1.5, 2), (-1.567, 2), (1234567890123450, 0), (1e-7, 0)]
    text = '<c r="{}" t="inlineStr"><is><t>{}</t></is></c>'.format
    rows = f'<row r="2">{text("B2", "prompt")}{text("C2", "completion")}</row>' + "".join(
        f'<row r="{n}">{text(f"B{n}", "Hi")}<c r="C{n}" s="{style}"><v>{value}</v></c></row>'
        for n, (value, style) in enumerate(cells, 3)
    )
    links = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = '<Relationships><Relationship Id="a" Type="{}/{}" Target="{}"/></Relationships>'.format
    parts = {
        "_rels/.rels": link(links, "officeDocument", "xl/workbook.xml"),
        "xl/_rels/workbook.xml.rels": link(links, "worksheet", "worksheets/one.xml"),
        "xl/workbook.xml": f'<workbook xmlns:r="{links}"><sheets><sheet name="S" r:id="a"/>'
        "</sheets></workbook>",
        "xl/styles.xml": '<styleSheet><numFmts><numFmt numFmtId="164" formatCode="000"/></numFmts>'
        '<cellXfs><xf numFmtId="0"/><xf numFmtId="164"/><xf numFmtId="2"/></cellXfs></styleSheet>',
        "xl/worksheets/one.xml": f"<worksheet><sheetData>{rows}</sheetData></worksheet>",
    }
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as book:
        for name, content in parts.items():
            book.writestr(name, content)
    answers = [example.answer for example in read_examples(tmp_path / "a.xlsx")]
    assert answers == ["007", "1.50", "-1.567", "1234567890123450", "0.0000001"]


def test_a_row_that_equals_a_lone_header_is_kept(tmp_path):
    prompts = read(tmp_path, "a.csv", "text\nimage\ntext\n", has_answers=False)
    assert prompts == [("image", ""), ("text", "")]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"label": "FALSE"}])
def test_a_row_that_is_marked_as_bad_is_left_out_and_named(mark, capsys):
    rows = [{"prompt": "a", "completion": "good"}, {"prompt": "b", "completion": "bad", **mark}]
    assert [example.answer for example in read_examples(rows)] == ["good"]
    assert "left out; the first is the data, row 2" in capsys.readouterr().err
    assert len(read_examples(rows, Columns(has_answers=False))) == 2


def test_a_label_of_zero_is_no_mark_where_it_is_the_answer_or_one_of_many():
    assert len(read_examples([{"text": "a", "label": n} for n in range(2)])) == 2
    assert len(read_examples([{"prompt": "a", "answer": "b", "label": n} for n in range(3)])) == 3
    assert read_examples([{"text": "a", "label": 0, "why": "b"}], Columns(answer="why"))


def test_a_turn_that_is_marked_as_bad_is_context_and_never_an_answer():
    def chat(*weights):
        answers = ({"role": "assistant", "content": n, "weight": w} for n, w in enumerate(weights))
        return {"messages": [t for a in answers for t in ({"role": "user", "content": "?"}, a)]}

    (example,) = read_examples([chat(1, 0, 1, 0), chat(0)])
    assert [(len(e.prompt), e.answer) for e in example.each_answer()] == [(1, "0"), (5, "2")]


def test_sharegpts_calls_become_tool_calls():
    call = {"name": "add", "arguments": {"a": 1}}
    turns = [{"from": "human", "value": "?"}, {"from": "function_call", "value": json.dumps(call)}]
    (example,) = read_examples([{"conversations": turns}])
    assert example.answer_fields == {"tool_calls": [{"type": "function", "function": call}]}


def test_quotes_are_text_in_a_table_of_bare_tabs(tmp_path):
    content = 'prompt\tcompletion\n"Stop," said who?\t"Up" (2009)\n'
    assert read(tmp_path, "a.tsv", content) == [('"Stop," said who?', '"Up" (2009)')]


def test_float32_keeps_its_short_form(tmp_path):
    numbers = pyarrow.array([0.1, 2.0], pyarrow.float32())
    columns = pyarrow.table({"prompt": ["a", "b"], "completion": numbers})
    pyarrow.parquet.write_table(columns, tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", datasets.Dataset(columns)):
        assert [example.answer for example in read_examples(source)] == ["0.1", "2.0"]


def test_a_folder_reads_its_shards_as_files_and_names_the_rest(tmp_path, capsys):
    (tmp_path / "train-0.csv").write_text(table(rows=PAIRS[:2]))
    write_jsonl(tmp_path / "train-1.jsonl", ROWS[2:])
    write_jsonl(tmp_path / "test.jsonl", ROWS)
    (tmp_path / "notes.md").touch()
    assert [(e.prompt, e.answer) for e in read_examples(tmp_path)] == EXPECTED
    said = capsys.readouterr().err
    assert "notes.md" in said and "read for training, and not test.jsonl" in said


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    def row(*cells):
        kinds = {str: '"string"><text:p>{}</text:p>', int: '"float" office:value="{}">'}
        inner = (kinds[type(cell)].format(cell) for cell in cells)
        tags = (f"<table:table-cell office:value-type={c}</table:table-cell>" for c in inner)
        return f"<table:table-row>{''.join(tags)}</table:table-row>"

    rows = row("My examples") + row("Prompt", "Answer") + row("Agent?", "007") + row("Days?", 7)
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="One">{rows}</table:table>')
    assert [(e.answer, e.where[-16:]) for e in read_examples(tmp_path / "a.ods")] == [
        (" 007", "sheet One, row 3"),
        (" 7", "sheet One, row 4"),
    ]


@pytest.mark.parametrize("name", ["clean.csv", "clean.jsonl"])
def test_the_limit_on_rows_holds_for_files(tmp_path, monkeypatch, name):
    monkeypatch.setattr("prisme_hf.data.records.MAX_RECORDS", 3)
    with pytest.raises(PrismeError, match="more than the limit of 3 rows"):
        read(tmp_path, name, SPELLINGS[name])


@pytest.mark.parametrize(
    ("row", "prompt", "answers"),
    [
        ({"instruction": "Add.", "input": "1 2", "output": 3}, "Add.\n\n1 2", [" 3"]),
        ({"instruction": "Add.", "input": "", "output": 3}, "Add.", [" 3"]),
        ({"text": "Fine.", "label": "good"}, "Fine.", [" good"]),
        ({"text": "Fine.", "labels": ["good", "short"]}, "Fine.", [" good, short"]),
        ({"prompt": "Which?", "answer": [0, 1, 0]}, "Which?", [" 0, 1, 0"]),
        (
            {"question": "Who?", "context": "Ann ran.", "answer": "Ann"},
            "Ann ran.\n\nWho?",
            [" Ann"],
        ),
        ({"question": "Who?", "answers": {"text": ["Ann", "she"]}}, "Who?", [" Ann", "she"]),
        ({"prompt": "Yes?", "answer": ["yes", "yeah"]}, "Yes?", [" yes", "yeah"]),
        (
            {"system": "Be brief.", "prompt": "Hi", "response": "Yo"},
            [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
            ["Yo"],
        ),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
            [{"role": "user", "content": "Hi"}],
            ["Yo"],
        ),
    ],
)
def test_common_forms_lose_no_column(row, prompt, answers, capsys):
    (example,) = read_examples([row])
    assert (example.prompt, [example.answer, *example.also_accepted]) == (prompt, answers)
    assert not capsys.readouterr().err


def test_a_template_builds_the_prompt_and_what_it_leaves_is_named(tmp_path, capsys):
    content = "Title,Body Text,Notes,label\n{a},007,seen,x\n"
    read_back = read(tmp_path, "a.csv", content, template="{{{title}}}\n{body_text}:")
    assert read_back == [("{{a}}\n007:", " x")]
    assert "columns not used: notes;" in capsys.readouterr().err
    for template, message in (("{title", "write a brace twice"), ("{a.b}", "template's 'a.b'")):
        with pytest.raises(PrismeError, match=message):
            read_examples(ROWS, Columns(template=template))


def test_any_accepted_answer_is_right():
    (example,) = read_examples([{"prompt": "Yes?", "answer": ["yes", "yeah"]}])
    assert [Prompting().reference(example, said) for said in ("yeah", "no")] == ["yeah", "yes"]


def test_completions_chats_and_plain_text():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    rows = [{"prompt": "un", "completion": "done"}, {"messages": turns}, {"text": "Just text."}]
    assert [(e.prompt, e.answer) for e in read_examples(rows)] == [
        ("un", "done"),
        (turns[:1], "Yes"),
        ("", "Just text."),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"prompt": "x"\n', "a.jsonl, line 5: invalid JSON"),
        ("a.jsonl", LINES + '{"prompt": "x", "answer": null}', "line 5: 'answer' is empty"),
        ("a.jsonl", '{"prompt": "x", "answer": "y", "completion": "z"}', "line 1.*several ways"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "x"}]}', "end with the assistant"),
        ("a.csv", "prompt,answer\nx,y\none, two,3\n", "line 3: 3 cells under 2"),
        ("a.csv", 'prompt,answer\n"x,y\nz,w\n', "line 2: a quote is not closed"),
        ("a.csv", "in,out\nx,y\n", "line 1: no header.*'in,out'.*--prompt-column"),
        ("a.csv", "prompt,answer,Answer\nx,y,z\n", "two columns are named"),
        ("a.csv", "prompt,answer\n", "no examples"),
        ("a.parquet", "text", "not a readable Parquet"),
        ("a.xlsx", "", "not a readable workbook"),
        ("a.jsonl.gz", LINES, "cannot be read"),
        (
            "a.csv",
            "prompt,answer\0",
            "line 1: a NUL byte; save the file as",
        ),
        ("a.jsonl", '{"prompt": "x", "answer": ' + "9" * 5000 + "}", "line 1: a number has"),
        ("a.jsonl", '{"prompt": "x", "answer": []}', "'answer' is empty"),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}',
            "only text",
        ),
        ("a.docx", "", r"choose from: \.jsonl"),
        ("a.jsonl", LINES + '{"prompt": "x", "answer": NaN}', "line 5: 'answer' is empty"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
    ],
)
def test_broken_input_names_file_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(PrismeError, match=message):
        read(tmp_path, name, content)


cells = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1).filter(
    str.strip
)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_any_text_survives_a_table(tmp_path_factory, pairs, delimiter):
    content = table(("prompt", "completion"), pairs, delimiter=delimiter, quoting=csv.QUOTE_ALL)
    assert read(tmp_path_factory.mktemp("table"), "a.csv", content) == pairs


@given(st.lists(st.integers(0, 40), min_size=30, max_size=80).filter(lambda n: len(set(n)) >= 8))
def test_parts_share_no_prompt_and_lose_no_row(numbers):
    examples = [Example(str(at), f"q{number}", f"a{at}") for at, number in enumerate(numbers)]
    parts = partition(examples)
    assert sorted(e.id for part in parts.values() for e in part) == sorted(e.id for e in examples)
    prompts = [{e.prompt for e in part} for part in parts.values()]
    assert all(prompts) and sum(map(len, prompts)) == len(set(numbers))
    assert partition(examples[::-1]) == parts


def test_evaluation_prompts_are_not_trained_on():
    examples = [Example(str(n), f"q{n}", "a") for n in range(12)]
    parts = partition(examples, {"a": examples[:1], "b": examples[1:2]})
    assert parts.pop("a") + parts.pop("b") == examples[:2]
    assert {e.id for part in parts.values() for e in part} == {str(n) for n in range(2, 12)}


def test_a_prompt_keeps_its_tokens_where_the_answer_would_merge_with_it():
    tokenizer = small_tokenizer()
    prompt = tokenizer("x = 1; pri").input_ids
    assert tokenizer("x = 1; print").input_ids[: len(prompt)] != prompt
    rows = Prompting.for_tokenizer(tokenizer).encode(tokenizer, [Example("0", "x = 1; pri", "nt")])
    ids, cut = rows.row(0).tolist(), rows.prompt_lengths[0]
    assert ids[:cut] == prompt and tokenizer.decode(ids[cut:]) == "nt<|endoftext|>"


@pytest.mark.parametrize(
    ("pattern", "text", "answer"),
    [
        ("####", "So 3 + 4 = 7.\n#### 7", "7"),
        ("boxed", r"\boxed{1} or \boxed{\frac{1}{\sqrt{2}}}.", r"\frac{1}{\sqrt{2}}"),
        ("####", "#### 4,200", "4200"),
        ("####", "#### 4,20", "4,20"),
        ("####", "It ran out of", None),
        ("first-line", " Paris\nQ: And Spain?", "Paris"),
        (r"is (\d+)", "it is 12", "12"),
    ],
)
def test_answer_patterns(pattern, text, answer):
    assert Prompting(answer_pattern=pattern).final_answer(text) == answer


def test_an_example_past_the_context_is_reported():
    with pytest.raises(PrismeError, match=r"a\.csv, line 2: 9 tokens do not fit"):
        require_within_context([Example("0", "q", "a", "a.csv, line 2")], [9], 8)


@pytest.mark.parametrize("lines", [
    ['"Great film\tpos', "awful\tneg", 'the screen is 5"\tneg'],
    ['"Great film\tpos', 'the screen is 5"\tneg'],
    ['fine\t"pos', "awful\tneg", 'bad\tneg"'],
    ['"size\t5"'],
])  # fmt: skip
def test_stray_quotes_in_a_tsv_join_nothing(tmp_path, lines):
    content = "\n".join(["prompt\tcompletion", *lines])
    assert read(tmp_path, "a.tsv", content) == [tuple(line.split("\t")) for line in lines]


def test_a_csvs_quotes_may_hold_lines_but_not_whole_rows(tmp_path):
    assert read(tmp_path, "a.csv", 'text,label\n"Hi, all\nbye",neg\nok,pos')[0][0] == "Hi, all\nbye"
    with pytest.raises(PrismeError, match="line 2: a quote joins 3 lines"):
        read(tmp_path, "a.csv", 'text,label\n"Great,pos\nawful,neg\nit is 5",neg\nok,pos')


@pytest.mark.parametrize(
    ("names", "weights"), [(("prompt", "answer"), (0, 2.5, 1)), (("text", "label"), (0, 1, 1))]
)
def test_a_parcels_weight_drops_no_row(names, weights):
    assert len(read_examples([dict.fromkeys(names, "a") | {"weight": w} for w in weights])) == 3


def test_a_text_beside_another_column_is_plain_only_when_told():
    assert read_examples([{"text": "a", "category": "b"}])[0].answer == " b"
    assert read_examples([{"text": "a", "id": 1}])[0].answer == "a"
    rows = [{"text": "a", "queue": "b", "prompt": "c"}]
    assert read_examples(rows, Columns(answer="text"))[0].prompt == "c"
    rows = [{"text": "a", "queue": "b"}]
    with pytest.raises(PrismeError, match=r"answers: queue\? Name it with --answer-column"):
        read_examples(rows)
    for columns in (Columns(answer="text"), Prompting(answer_column="text").columns(Columns())):
        assert [(e.prompt, e.answer) for e in read_examples(rows, columns)] == [("", "a")]


@pytest.mark.parametrize(
    ("column", "passages", "text"),
    [
        ("story", ["A.", "B."], "A.\nB."),
        ("paragraphs", [{"title": "T", "paragraph_text": "A.", "is_supporting": True}], "T: A."),
        ("ctxs", [{"text": "A.", "score": 1}, {"title": "U", "text": "B."}], "A.\nU: B."),
        ("context", [["T", ["A.", " B."]], ["U", ["C."]]], "T: A. B.\nU: C."),
        ("context", {"title": ["T", "U"], "sentences": [["A.", " B."], ["C."]]}, "T: A. B.\nU: C."),
    ],
)
def test_passages_reach_the_prompt(column, passages, text):
    rows = [{column: passages, "question": "Q?", "answer": "A"}]
    assert read_examples(rows)[0].prompt == f"{text}\n\nQ?"
    assert (
        read_examples(rows, Columns(template=f"{{question}} {{{column}}}"))[0].prompt
        == f"Q? {text}"
    )


def test_squads_nesting_gives_a_row_for_each_question(tmp_path):
    answers = [{"text": "Ann", "answer_start": 0}, {"text": "Ann ran", "answer_start": 0}]
    qas = [{"question": "Who?", "answers": answers}, {"question": "Why?", "answers": []}]
    article = {"title": "T", "paragraphs": [{"context": "Ann ran.", "qas": qas}]}
    (tmp_path / "a.json").write_text(json.dumps({"version": "2", "data": [article]}))
    assert [(e.prompt, e.answer, e.also_accepted) for e in read_examples(tmp_path / "a.json")] == [
        ("Ann ran.\n\nWho?", " Ann", ("Ann ran",)),
        ("Ann ran.\n\nWhy?", " unanswerable", ()),
    ]


def test_aliases_are_right_too_but_options_are_not():
    rows = [{"prompt": "?", "answer": "a", "answers": ["a", other]} for other in "ba"]
    assert [example.also_accepted for example in read_examples(rows)] == [("b",), ()]
    assert read_examples(rows[:1])[0].also_accepted == ()
