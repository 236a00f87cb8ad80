"""A bad flag or file is refused before any heavy library is imported."""

import pytest
from support import run_program

from prisme_hf.cli import checks
from prisme_hf.inference.loading import DTYPES
from prisme_hf.methods.registry import SYSTEMS
from prisme_hf.model.routers import router_class
from prisme_hf.model.settings import MAX_BUDGET


def test_refusals_load_no_heavy_library(tmp_path):
    (tmp_path / "a.csv").write_bytes("text,label\nthé,a\n".encode("cp1252"))
    program = """
import sys
from _prisme_entry import main
fit = "fit --model a/b --out out --data "
for command in (fit + "b.csv", fit + "a.csv", fit + "a.csv --compare lore", "eval ./absent",
                "predict a/b --data a.csv --out b.csv --budget lots"):
    sys.argv = ["prisme", *command.split()]
    try:
        main()
    except SystemExit as stop:
        assert stop.code == 1
assert not {"torch", "transformers", "datasets"} & set(sys.modules)
"""
    causes = ["no such file", "cp1252", "system 'lore'", "not a model's folder", "budget 'lots'"]
    for cause, line in zip(causes, run_program(program, cwd=tmp_path).splitlines(), strict=True):
        assert cause in line


def test_the_command_line_knows_the_librarys_names():
    assert checks.DTYPES == DTYPES and checks.BUDGETS[-1] == str(MAX_BUDGET)
    built_in = {n for n, spec in SYSTEMS.items() if type(spec).__module__.startswith("prisme_hf")}
    assert set(checks.SYSTEMS) == built_in
    with pytest.raises(ValueError, match=f"choose from: {', '.join(checks.ROUTERS)}"):
        router_class("")


def test_results_never_replace_a_file_of_the_users(prisme, tmp_path):
    (data := tmp_path / "rows.json").write_text('[{"prompt": "a", "answer": "b"}]')
    prisme("eval", "a/b", "--eval-data", data, "--json", data, refused="holds something else")
