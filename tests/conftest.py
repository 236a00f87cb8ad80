import gc
import os
import shutil
import sys
import tempfile
from typing import NamedTuple

# Before any Hugging Face import: no test may reach a real server, or a user's cache or token.
_HOME = tempfile.TemporaryDirectory()
os.environ |= {"HF_HOME": _HOME.name, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
os.environ["RAYON_NUM_THREADS"] = "3"  # so that tokenizers have several workers on any machine
for _name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "PRISME_PROTOCOL", "PRISME_DEBUG"):
    os.environ.pop(_name, None)
if not os.environ.get("PRISME_TEST_GPU"):  # all other tests are written for a CPU
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

os.fsync = lambda _: None  # it guards against a power cut, and only makes a test wait
gc.set_threshold(100_000)  # as the command line does: it speeds up the imports

import pytest  # noqa: E402
from filelock import FileLock  # noqa: E402
from hypothesis import settings  # noqa: E402
from support import documents, save_base, write_jsonl  # noqa: E402

from prisme_hf.cli import main  # noqa: E402
from prisme_hf.config.loading import load_config  # noqa: E402
from prisme_hf.report import plots  # noqa: E402
from prisme_hf.runs.run import run_study  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


_DRAWN = ["accuracy_against_actions", "quality_against_latency"]
_DRAWN += ["accuracy_against_share_answered", "learning_curves"]
FIGURES = {name: getattr(plots, name) for name in _DRAWN}
for _name in FIGURES:  # drawing is most of a tiny report's time; `with_figures` turns it on
    setattr(plots, _name, lambda _: None)


# Two workers take files in this order, and then the rest as they come. While the first trains the
# shared study, the second gets files that do not need it, so that it does not wait. The longest
# files come next, so that both workers end together.
_NEED_NO_STUDY = ["suite", "examples", "config", "statistics", "corpus", "validation"]
FIRST_FILES = ["run", *_NEED_NO_STUDY, "fit", "ranks", "publish", "devices", "beside_lora"]


def pytest_configure(config):
    config.option.loadscopereorder = False  # by default xdist starts with the most tests


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(FIRST_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_collection_finish():
    gc.freeze()  # or each system's training would begin by scanning every library's objects


def pytest_runtest_teardown():
    gc.collect()
    gc.freeze()  # and those of the libraries that this test was the first to import


@pytest.fixture
def with_figures(monkeypatch):
    for name, draw in FIGURES.items():
        monkeypatch.setattr(plots, name, draw)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def prisme(monkeypatch, capsys):
    """Runs the command line in this process. `refused=TEXT` expects one line that holds TEXT."""

    def call(*arguments, refused=None):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["prisme", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        outcome = Outcome(stop.value.code or 0, *capsys.readouterr())
        assert bool(outcome.status) == bool(refused), outcome.err
        if refused:
            assert refused in outcome.err.splitlines()[-1]
            assert outcome.err.splitlines()[-1].startswith("prisme: ")
        return outcome

    return call


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """A finished smoke run with two seeds and a corpus, shared by all workers. Do not change it."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with FileLock(base / "study.lock"):
        if not (base / "study" / "report.html").exists():
            text = write_jsonl(base / "text.jsonl", [{"text": text} for text in documents(500)])
            overrides = ["seeds=[1,2]", f"corpus.source={text}", "evaluation.oracle2_items=1"]
            overrides += ["backbone_training.text_rows=2", "adapter_training.text_rows=1"]
            overrides += ["evaluation.adaptive=[value,value-stop]", "evaluation.items=10"]
            overrides += ["evaluation.selection_items=10", "adapter_training.steps=6"]
            run_study(load_config("smoke", overrides), base / "study")
    return base / "study"


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
def copied(study, tmp_path):
    return shutil.copytree(study, tmp_path / "run")
