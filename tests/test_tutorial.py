"""The tutorial's own commands, on a tiny model and a few rows."""

import json
import re
import runpy
import shlex
import sys
from collections import Counter
from http.client import HTTPConnection
from random import Random
from urllib.parse import urlsplit

import pytest
from support import ROOT, start

SCRIPT = ROOT / "examples/whereabouts.py"
SMALL = {"--rows": "20", "--steps": "2", "--hops": "1"}


def commands(base):
    text = (ROOT / "docs/tutorial.md").read_text().replace("EleutherAI/pythia-70m", str(base))
    for flag, value in SMALL.items():
        text = re.sub(rf"{flag}( \d+)+", f"{flag} {value}", text)
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", " ")
    return map(shlex.split, lines.splitlines())


def test_the_commands_lead_from_a_file_to_a_served_answer(prisme, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "LICENSE").write_text("Some prose; and more of it. A third sentence.")
    _install, *making, fit, evaluate, trace, serve, curl, document, predict = commands(base)
    for _python, script, *arguments in (*making, document):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(ROOT / script), run_name="__main__")
    assert "Thinking:" in prisme(*fit[1:]).out
    assert "20 items" in prisme(*evaluate[1:]).out
    prisme(*trace[1:])
    assert (tmp_path / "trace.html").exists()
    prisme(*predict[1:], "--budget", 2, "--router", "uniform")
    row = json.loads((tmp_path / "answer.jsonl").read_text().splitlines()[0])
    assert "Some prose;" in row["prompt"] and "prediction_evidence" in row

    _curl, url, _flag, body = curl
    server = start("-m", "prisme_hf", *serve[1:], "--port", 0)
    try:
        ports = (re.search(r"127\.0\.0\.1:(\d+)", line) for line in server.stdout)
        connection = HTTPConnection("127.0.0.1", int(next(filter(None, ports))[1]), timeout=120)
        connection.request("POST", urlsplit(url).path, body)
        reply = json.load(connection.getresponse())
    finally:
        server.kill()
        server.communicate()
    assert reply["model"] == "whereabouts" and "actions" in reply["usage"]


@pytest.mark.parametrize("hops", [1, 2, 5, 10])
def test_a_storys_answer_is_at_the_end_of_its_chain_and_in_no_favoured_place(hops):
    story = runpy.run_path(str(SCRIPT))["story"]
    places = Counter()
    for seed in range(300):
        row = story(Random(seed), hops)
        leads_to = dict(re.findall(r"(\w+) is (?:with|in) (\w+)\.", row["prompt"]))
        at = re.search(r"Where is (\w+)\?", row["prompt"])[1]
        for _ in range(hops):
            at = leads_to[at]
        assert at == row["answer"] and at not in leads_to
        places[re.findall(r"is in (\w+)", row["prompt"]).index(at)] += 1
    assert len(places) == 3 and max(places.values()) < 130
