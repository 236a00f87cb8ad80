"""`prisme serve`: transformers' own OpenAI-compatible server, with our loading and the dial.

It gives subclasses only private hooks, which a test checks through the `openai` client.
"""

import socket
from collections.abc import Callable
from typing import Any, Literal

import torch
import uvicorn
from fastapi import HTTPException
from fastapi.responses import JSONResponse
from pydantic import ConfigDict, Field, StrictInt
from transformers import GenerationConfig
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import ModelLoader, ModelManager
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import BaseHandler, prompt_length

from ..data.conversations import read_list, read_turns
from ..data.examples import Example
from ..data.prompting import Prompting
from ..data.records import Record
from ..errors import PrismeError, unknown
from ..model.routers import router_class
from ..model.settings import check_budget
from ..schema import Section, validated
from ..scoring.loading import load_backbone_config, load_model, load_words, resolve_name

EFFORTS = {"none": 0, "minimal": 1, "low": 2, "medium": 4, "high": 8, "xhigh": 8, "max": 8}
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health")
_OUR_FIELDS = ("budget", "router", "reasoning_effort")


def serve(
    model: str,
    host: str,
    port: int,
    announce: Callable[[str], None],
    dtype: str | None = None,
    budget: int | None = None,
    router: str | None = None,
) -> None:
    """Answer requests until interrupted. `announce` gets the base URL once the model is loaded."""
    dial = _dial({"budget": budget, "router": router})
    loader = _Loader(resolve_name(model), dtype)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        try:
            manager = ModelManager(loader, force_model=model)
        except RuntimeError as error:  # from the process that loads the model
            raise PrismeError(f"could not load {model}: {error}") from None
        handlers = (kind(manager, loader.prompting, dial) for kind in (_Chat, _Text, _Responses))
        app = build_server(manager, *handlers, None, None)
        app.router.routes[:] = [route for route in app.router.routes if route.path in _ROUTES]
        for refusal in (ValueError, HTTPException):
            app.add_exception_handler(refusal, _refuse)
        address = f"[{host}]" if family == socket.AF_INET6 else host
        announce(f"http://{address}:{listener.getsockname()[1]}/v1")
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _refuse(_request: Any, error: Exception) -> JSONResponse:
    """In OpenAI's form, since its client shows no message in any other."""
    problem = {"message": getattr(error, "detail", str(error)), "type": "invalid_request_error"}
    return JSONResponse({"error": problem}, getattr(error, "status_code", 400))


class _Loader(ModelLoader):
    """The model runs in a process of its own, which gets a copy of this."""

    def __init__(self, name: str, dtype: str | None) -> None:
        super().__init__(dtype=dtype)
        self.name = name
        self.tokenizer, self.prompting = load_words(name)

    def load_processor(self, model_id: str) -> Any:
        return self.tokenizer

    def load_config(self, model_id: str) -> tuple[Any, GenerationConfig]:
        return load_backbone_config(self.name), self.prompting.greedy()

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        model = load_model(self.name, self.dtype)
        model.generation_config = self.prompting.greedy()
        return model, self.tokenizer


class _Request(Section):
    """The fields that would otherwise fail inside the model, or be ignored in silence."""

    model_config = ConfigDict(extra="ignore")

    max_tokens: StrictInt | None = Field(None, ge=1)
    max_completion_tokens: StrictInt | None = Field(None, ge=1)
    max_output_tokens: StrictInt | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    seed: StrictInt | None = Field(None, ge=0, lt=2**63)
    stop: str | list[str] | None = None
    n: Literal[1] | None = None
    reasoning_effort: str | None = None
    reasoning: dict[str, str | None] | None = None


def _dial(body: dict[str, Any]) -> dict[str, Any]:
    """The keywords for `generate` that a request sets."""
    effort = body.get("reasoning_effort") or (body.get("reasoning") or {}).get("effort")
    dial = {name: body[name] for name in ("budget", "router") if body.get(name) is not None}
    if effort and effort not in EFFORTS:
        raise unknown("reasoning effort", effort, EFFORTS)
    if effort and dial.setdefault("budget", EFFORTS[effort]) != EFFORTS[effort]:
        raise PrismeError("the budget and the reasoning effort differ; give only one of them")
    check_budget(dial.get("budget", 0))
    router_class(dial.get("router", "uniform"))
    return dial


class _Dialled(BaseHandler):
    """Prompts as in training, greedy answers unless a temperature is given, and the dial."""

    needed: str  # the field that holds the prompt

    def __init__(self, manager: ModelManager, prompting: Prompting, dial: dict[str, Any]) -> None:
        super().__init__(manager, manager.generation_state)
        self.prompting = prompting
        self.dial = dial

    def _validate_request(self, body: dict[str, Any]) -> None:
        if not body.get(self.needed):
            raise PrismeError(f"the request has no {self.needed}")
        validated(_Request, body)
        super()._validate_request({key: body[key] for key in body if key not in _OUR_FIELDS})

    def render_messages(self, engine: Any, messages: Any, body: dict[str, Any]) -> dict[str, Any]:
        record = Record("the request", body | {"messages": messages})
        tools = self._normalize_tools(read_list(record, "tools")) if body.get("tools") else None
        example = Example("", read_turns(record, "messages"), "", record.where, tools=tools)
        ids = torch.tensor([self.prompting.encode_asked(engine.processor, example)])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def _build_generation_kwargs(self, body: dict[str, Any], config: Any) -> dict[str, Any]:
        keywords = super()._build_generation_kwargs(body, config)
        keywords["max_new_tokens"] = self.prompting.max_new_tokens  # each endpoint overrides it
        keywords["do_sample"] = bool(keywords["temperature"])
        if not keywords["do_sample"]:
            keywords |= {"temperature": None, "top_p": None}
        return keywords | self.dial | _dial(body)

    def _log_request(self, _: str, engine: Any, inputs: Any, keywords: Any, *__: Any) -> None:
        """The one hook that has both prompt and settings: end the answer with the context."""
        if context := self.generation_state.context_length(engine.model_config):
            room = context - prompt_length(inputs)
            keywords["max_new_tokens"] = min(keywords["max_new_tokens"], room)


class _Chat(ChatCompletionHandler, _Dialled):
    needed = "messages"


class _Text(CompletionHandler, _Dialled):
    needed = "prompt"


class _Responses(ResponseHandler, _Dialled):
    needed = "input"
