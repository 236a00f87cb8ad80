"""The layout, the entry point, and the manual's examples."""

import ast
import re
import shlex
from graphlib import TopologicalSorter
from importlib import import_module

import pytest
import torch
from support import (
    ROOT,
    ROUTERS,
    SMALL_SUITE,
    copy_task,
    flags_of,
    randomised,
    run_program,
    some_ids,
    tiny_lm,
    write_jsonl,
)

import prisme_hf
from prisme_hf.model.settings import EditorSettings

LAYERS = ["model", "runtime", "protocol", "data", "suite", "tasks", "training", "inference"]
LAYERS += ["evaluation", "config", "methods", "report", "runs", "hub", "fitting"]
LAYERS += ["api", "serving", "cli"]
PAGES = [ROOT / "README.md", ROOT / "results/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def imports():
    """For each module, those of ours that it imports: in functions and for types too."""
    package = ROOT / "src/prisme_hf"
    paths = {
        path.relative_to(package).with_suffix("").parts: path for path in package.rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        graph[module] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = (*module[: -node.level], *(node.module or "").split("."))
                source = tuple(filter(None, source))
                for alias in node.names:
                    meant = ((*source, alias.name), (*source, alias.name, "__init__"))
                    meant += (source, (*source, "__init__"))
                    graph[module].add(next(name for name in meant if name in paths))
    return graph


def test_imports_point_down():
    for (layer, *name), imported in imports().items():
        targets = {target[0] for target in imported}
        if layer in LAYERS:
            assert not targets & set(LAYERS[LAYERS.index(layer) + 1 :]), (layer, name)
        if layer == "model":
            assert targets <= {"model"}, f"{name} could not travel with a checkpoint"


def test_imports_form_no_circle():
    TopologicalSorter(imports()).prepare()  # whose error names the circle


def test_help_loads_no_heavy_library():
    program = """
import sys
from _prisme_entry import main
for sys.argv in (["prisme", "--help"], ["prisme", "fit", "--help"]):
    try:
        main()
    except SystemExit as stop:
        assert not stop.code
assert not {"torch", "transformers", "datasets", "numpy"} & set(sys.modules)
"""
    assert "protocol" in run_program(program)


def test_a_new_process_loads_and_answers_with_no_dataset_library(tmp_path):
    model, ids = randomised(tiny_lm()), some_ids(2, 9)
    model.save_pretrained(tmp_path)
    expected = {router: model(ids, budget=8, router=router).logits.detach() for router in ROUTERS}
    torch.save((ids, expected), tmp_path / "expected.pt")
    program = f"""
import os, sys, torch, transformers, prisme_hf
model = transformers.AutoModelForCausalLM.from_pretrained(".")
assert type(model) is prisme_hf.PrismeForCausalLM
assert not any(weight.requires_grad for weight in model.backbone.parameters())
ids, expected = torch.load("expected.pt")
for router, logits in expected.items():
    torch.testing.assert_close(model(ids, budget=8, router=router).logits, logits)

from prisme_hf.inference.loading import load_system
from prisme_hf.api.generate import answer
system = load_system("{ROOT}/tests/fixtures/format-1/run/seed-1/prisme")
answer(system, "Code: x = 4; print x. Answer:", system.dial())
assert not {{"datasets", "evaluate"}} & set(sys.modules) and "ACCELERATE_USE_CPU" not in os.environ
print("answered")
"""
    assert "answered" in run_program(program, cwd=tmp_path)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_examples_run(page, study, base, tmp_path, monkeypatch):
    """With a tiny model in place of each real one, and a small suite."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("prisme_hf.suite.builder.SuiteSpec", type("Small", (), {
        "model_fields": {}, "__new__": lambda _: SMALL_SUITE,
    }))  # fmt: skip
    write_jsonl(tmp_path / "examples.jsonl", copy_task(20))
    stand_ins = {"HuggingFaceTB/SmolLM2-135M": base, "runs/quick": study, "steps=600": "steps=2"}
    stand_ins['"examples.jsonl", "adapter")'] = '"examples.jsonl", "adapter", steps=2)'
    names = {}
    for code in blocks(page, "python"):
        for real, small in stand_ins.items():
            code = code.replace(real, str(small))
        exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_links_exist(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["prisme"]:
            flags = flags_of(" ".join(words[1 : 3 if words[1] == "protocol" else 2]))
            assert {word for word in words if word.startswith("--")} <= set(flags), line
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_version_is_the_changelogs_newest():
    newest = re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert prisme_hf.__version__ == newest
    assert f"\nversion: {newest}\n" in (ROOT / "CITATION.cff").read_text()


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: prisme_hf\.(\w+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(prisme_hf.__all__)


def test_the_method_page_lists_every_setting():
    page = (ROOT / "docs/method.md").read_text()
    assert [name for name in EditorSettings().editor_settings() if f"`{name}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_tables_are_those_of_the_stored_results(page, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    manual = import_module("manual")
    text = page.read_text()
    assert manual.refreshed(text) == text, "run scripts/benchmarks/manual.py"


def test_every_generated_table_has_a_place_in_the_manual(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    manual = import_module("manual")
    marked = [name for page in PAGES for name in manual.MARKED.findall(page.read_text())]
    assert sorted(marked) == sorted(manual.TABLES)
