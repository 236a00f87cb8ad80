"""An editor's two graphs, for one token of one text: one reads the token, and the other thinks.

Each step of `Editor`'s interface is traced by itself, and a Loop node then repeats the action.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from onnxscript.optimizer import remove_unused_nodes
from torch import Tensor

from ..model.memory import Memory
from ..model.routers import Router
from ..model.thinking import SHUT_BELOW, Editor, with_open_gate
from ..model.workspace import Workspace
from . import store
from .sessions import ROUTER_SETTINGS
from .tracing import Tensors, trace

_SAMPLE_LENGTHS = (83, 150)  # a dimension that differs between two texts may have any size


def read_graph(editor: Editor, head_weight: Tensor) -> bytes:
    """From `memory.*`, `ids`, `features` and `head_weight` to the token's own `new.memory.*`."""
    return _Steps(editor, head_weight).traced("read")


def think_graph(editor: Editor, head_weight: Tensor, router: type[Router], path: Path) -> bytes:
    """From `memory.*`, `hidden` and the dial to `edited` and `actions`, of the last token.

    The steps that all routers share are kept beside `path`.
    """
    steps = _Steps(editor, head_weight, router)

    def shared(name: str) -> onnx.ModelProto:
        graph = store.load_or_make(path.with_suffix(f".{name}"), lambda: steps.traced(name))
        return onnx.load_from_string(graph)

    start, act, finish = map(shared, ("start", "act", "finish"))
    return _looped(start, onnx.load_from_string(steps.traced("route")), act, finish)


class _Steps:
    """Each step takes the named tensors so far, and returns those that it adds or changes."""

    def __init__(self, editor: Editor, head_weight: Tensor, router: type[Router] = Router) -> None:
        self.editor = copy.deepcopy(editor)  # tracing swaps its weights, which threads may share
        self.head_weight = head_weight.detach()
        self.router = router
        self.memory_type: Any = None
        self.fixed: Any = None

    def read(self, given: Tensors) -> Tensors:
        class WithoutEarlier(self.memory_type):  # type: ignore[name-defined]
            def followed_by(self, new: Memory) -> Memory:
                return new  # the caller appends it in place

        earlier = WithoutEarlier(**_under("memory", given))
        token = given["ids"], given["features"], torch.ones(1, 1, dtype=torch.bool)
        new = self.editor.encode_tokens(given["head_weight"], *token, None, earlier)
        return _named("memory", vars(new))

    def start(self, given: Tensors) -> Tensors:
        memory = self.memory_type(**_under("memory", given))
        sequence = torch.zeros(1, dtype=torch.long)
        workspace = self.editor.begin(
            memory, sequence, sequence + (memory.length - 1), given["hidden"]
        )
        relevance = workspace.relevance.where(
            given["is_gated"], with_open_gate(workspace).relevance
        )
        fixed = self.editor.fixed_terms(memory, workspace)
        self.fixed = self.fixed or fixed
        parts = vars(workspace) | {
            "step": sequence[0],
            "relevance": relevance,
            "marks": fixed.first,
        }
        return _named("workspace", parts) | dict(_leaves("fixed", fixed))

    def route(self, given: Tensors) -> Tensors:
        workspace = _workspace(given)
        router = self.router(self.editor, None)  # type: ignore[arg-type]
        router.settings = copy.copy(router.settings)
        vars(router.settings).update({name: given[name] for name in ROUTER_SETTINGS})
        source, target, acts = router.route(workspace, given["budget"])  # type: ignore[arg-type]
        goes_on = (workspace.relevance > SHUT_BELOW) & (True if acts is None else acts)
        return {"source": source, "target": target, "goes_on": goes_on[0]}

    def act(self, given: Tensors) -> Tensors:
        before = _workspace(given)
        fixed = _rebuilt("fixed", self.fixed, given)
        after = self.editor.act(before, fixed, given["source"], given["target"]).workspace
        changed = {n: part for n, part in vars(after).items() if part is not getattr(before, n)}
        return _named("workspace", changed)

    def finish(self, given: Tensors) -> Tensors:
        workspace = _workspace(given)
        actions = given["workspace.step"]
        edited = self.editor.edited(workspace, workspace.total).where(actions > 0, workspace.hidden)
        return {"edited": edited, "actions": actions}

    def traced(self, name: str) -> bytes:
        first, second = self._samples
        varying = {
            key: [dim for dim, size in enumerate(tensor.shape) if size != second[key].shape[dim]]
            for key, tensor in first.items()
        }
        step: Callable[[Tensors], Tensors] = getattr(self, name)
        is_early = name in ("read", "start")
        own = {k: v for k, v in first.items() if k.startswith(("workspace", "fixed")) != is_early}
        dial = {key: first[key] for key in ("source", "target", "budget", *ROUTER_SETTINGS)}
        return trace(self.editor, step, own | dial, varying)

    @cached_property
    @torch.no_grad()
    def _samples(self) -> list[Tensors]:
        return [self._sample(length) for length in _SAMPLE_LENGTHS]

    def _sample(self, length: int) -> Tensors:
        ids = torch.arange(length)[None] % len(self.head_weight)
        features = self.head_weight[ids][:, :, None].repeat(1, 1, self.editor.taps, 1)
        memory = self.editor.encode_tokens(self.head_weight, ids, features, ids >= 0)
        memory = memory.map(torch.abs)  # so that every token is salient
        self.memory_type = type(memory)
        given = _named("memory", vars(memory)) | {"head_weight": self.head_weight}
        given |= {"ids": ids[:, -1:], "features": features[:, -1:], "hidden": features[:, -1, -1]}
        given |= {"is_gated": torch.tensor(True), "budget": torch.tensor(1)}
        given |= {name: torch.tensor(kind(0)) for name, kind in ROUTER_SETTINGS.items()}
        given |= self.start(given)
        return given | self.route(given)


def _named(prefix: str, parts: Tensors) -> Tensors:
    return {f"{prefix}.{name}": part for name, part in parts.items() if part is not None}


def _under(prefix: str, given: Tensors) -> Tensors:
    return {key.partition(".")[2]: part for key, part in given.items() if key.startswith(prefix)}


def _workspace(given: Tensors) -> Workspace:
    parts: Any = {field.name: given.get(f"workspace.{field.name}") for field in fields(Workspace)}
    return Workspace(**parts)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested tuples."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, tuple):
        for number, part in enumerate(value):
            yield from _leaves(f"{name}.{number}", part)


def _rebuilt(name: str, like: Any, given: Tensors) -> Any:
    if not isinstance(like, tuple):
        return given.get(name, like)
    return type(like)(*(_rebuilt(f"{name}.{n}", part, given) for n, part in enumerate(like)))


def _looped(
    start: onnx.ModelProto, route: onnx.ModelProto, act: onnx.ModelProto, finish: onnx.ModelProto
) -> bytes:
    """start, route, then act and route for as long as the token goes on, and finish."""
    inputs = {"budget": helper.make_tensor_value_info("budget", TensorProto.INT64, [])}

    def inline(step: onnx.ModelProto, prefix: str, known: dict[str, str], into: Any) -> None:
        """`known` has the present name of each value, and gains the step's outputs."""
        graph = onnx.compose.add_prefix_graph(step.graph, prefix, rename_inputs=False)
        inputs.update({each.name: each for each in graph.input if each.name not in known})
        for node in graph.node:
            node.input[:] = [known.get(name, name) for name in node.input]
        into.node.extend(graph.node)
        into.initializer.extend(graph.initializer)
        into.value_info.extend(graph.value_info)
        known.update({each.name.removeprefix(f"{prefix}new."): each.name for each in graph.output})

    main = onnx.GraphProto(name="think")
    known: dict[str, str] = {}
    inline(start, "start/", known, main)
    inline(route, "first/", known, main)

    carried = {each.name[4:]: each.type for each in (*route.graph.output, *act.graph.output)}
    carried = {"goes_on": carried.pop("goes_on")} | carried
    body = onnx.GraphProto(name="action")
    body.input.append(helper.make_tensor_value_info("turn", TensorProto.INT64, []))
    body.input.extend(helper.make_value_info(f"loop/{n}", kind) for n, kind in carried.items())
    inner = known | {name: f"loop/{name}" for name in carried}
    inline(act, "act/", inner, body)
    inline(route, "next/", inner, body)
    body.output.extend(helper.make_value_info(inner[n], kind) for n, kind in carried.items())
    last = {name: f"last/{name}" for name in carried if name != "goes_on"}
    first = [known[name] for name in carried]
    main.node.append(helper.make_node("Loop", ["budget", *first], [*last.values()], body=body))

    known |= last
    inline(finish, "finish/", known, main)
    for each in finish.graph.output:
        name = each.name.removeprefix("new.")
        main.node.append(helper.make_node("Identity", [known[name]], [name]))
        main.output.append(helper.make_value_info(name, each.type))
    main.input.extend(inputs.values())
    model = helper.make_model(main, opset_imports=start.opset_import, ir_version=start.ir_version)
    remove_unused_nodes(model)
    return model.SerializeToString()
