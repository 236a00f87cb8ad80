"""Answer from `prisme export`'s folder, with only onnxruntime, tokenizers and numpy installed.

python examples/answer_from_onnx.py FOLDER PROMPT [BUDGET]
"""

import json
import sys
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

folder, prompt = Path(sys.argv[1]), sys.argv[2]
spec = json.loads((folder / "export.json").read_text(encoding="utf-8"))
dial = {"budget": int(sys.argv[3]) if sys.argv[3:] else spec["budget"], "is_gated": False}
graphs = {path.stem: InferenceSession(path) for path in folder.glob("*.onnx")}
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))


def run(name: str, **given: object) -> dict[str, np.ndarray]:
    graph = graphs[name]
    outputs = graph.run(None, {i.name: np.asarray(given[i.name]) for i in graph.get_inputs()})
    return {o.name.removeprefix("new."): outputs[n] for n, o in enumerate(graph.get_outputs())}


# The backbone's cache starts empty, and the editor's memory with some padding.
caches = [i for i in graphs["decoder"].get_inputs() if i.name.startswith("cache.")]
cache = {i.name: np.zeros((1, i.shape[1], 0, i.shape[3]), np.float32) for i in caches}
memory = {}
for part in graphs["read"].get_outputs():
    kind = np.float32 if "float" in part.type else np.int64
    memory[part.name[4:]] = np.zeros((1, spec["memory_padding"], *part.shape[2:]), kind)
memory["memory.position_ids"] -= 1

text = spec["before_prompt"] + (prompt.rstrip() if spec["strips_prompt"] else prompt)
ids = tokenizer.encode(text + spec["after_prompt"], None, False, spec["adds_special_tokens"]).ids
new, answer, actions = list(ids), [], []
while len(answer) < spec["max_new_tokens"] and len(ids) < (spec["context"] or np.inf):
    positions = {"position_ids": [np.arange(len(ids) - len(new), len(ids))]}
    cache = run("decoder", input_ids=[new], attention_mask=[[1] * len(ids)], **positions, **cache)
    states = cache.pop("states")  # [layers + 1, 1, new tokens, d]
    for at, token in enumerate(new):
        column = run("read", ids=[[token]], features=[[states[spec["taps"], 0, at]]], **memory)
        memory = {name: np.concatenate([part, column[name]], 1) for name, part in memory.items()}
    thought = run("think", hidden=states[-1, :, -1], **dial, **memory)
    logits = run("head", hidden=thought["edited"])["logits"][0]
    allowed = spec["label_tokens"].get(" ".join(map(str, answer)))
    new = [allowed[logits[allowed].argmax()] if allowed else int(logits.argmax())]
    actions.append(int(thought["actions"]))
    if new[0] in spec["stop_token_ids"]:
        break
    ids += new
    answer += new
print(json.dumps({"answer": tokenizer.decode(answer).strip(), "actions": actions}))
