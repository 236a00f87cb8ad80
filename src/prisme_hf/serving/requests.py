"""What a client may send. A field that is not named here is refused, and never ignored."""

import random
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..inference.decoding import Sampling
from ..inference.system import Dial
from ..model.settings import check_budget
from .errors import ApiError, blaming
from .models import Served

EFFORTS = {"none": 0, "minimal": 1, "low": 2, "medium": 4, "high": 8, "xhigh": 8, "max": 8}
MAX_STOPS = 32
MAX_TOP_LOGPROBS = 20

Length = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenId = Annotated[int, Field(strict=False)]  # as a key in JSON, it is text


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_empty(cls, given: Any) -> Any:
        """Clients write `null`, `""`, `[]` or `{}` for a setting that they do not make."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value not in (None, "", [], {})}

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            problem = error.errors()[0]
        place = [str(part) for part in problem["loc"]]
        if not place:
            raise ApiError(f"the body must be a JSON object: {problem['msg']}")
        if problem["type"] == "extra_forbidden":
            raise ApiError("this server does not support this field", ".".join(place))
        reasons = {"missing": "this field is missing or empty"}
        raise ApiError(reasons.get(problem["type"], problem["msg"]), place[0])


class Request(Fields):
    """What all three endpoints take."""

    model: str | None = None  # by default the first
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    budget: int | None = None
    router: str | None = None
    reasoning_effort: str | None = None
    evidence: bool = False
    user: str | None = None  # these two name the caller, and ask nothing of the answer
    safety_identifier: str | None = None
    prompt_cache_key: str = ""  # requests share cached openings only under the same key
    # The Responses API lacks these, and gains them here.
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=MAX_STOPS)] = []
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(filter(None, self.stop))

    def efforts(self) -> dict[str, str | None]:
        """Each field that may hold a reasoning effort, and what it holds."""
        return {"reasoning_effort": self.reasoning_effort}

    def dial(self, served: Served) -> Dial:
        budget = self.budget
        named_by = "budget"
        for field, effort in self.efforts().items():
            if effort is None:
                continue
            if effort not in EFFORTS:
                raise ApiError(f"unknown effort; choose from: {', '.join(EFFORTS)}", field)
            if budget not in (None, EFFORTS[effort]):
                raise ApiError(f"it differs from {named_by}; give only one of them", field)
            budget = EFFORTS[effort]
            named_by = field
        with blaming(named_by):
            budget = served.dial.budget if budget is None else check_budget(budget)
            served.system.dial(None, budget)
        with blaming("router"):
            usual = served.dial.router if served.system.thinks else None
            return served.system.dial(self.router or usual, budget)

    def sampling(self, choice: int) -> Sampling | None:
        """A seed gives each of a prompt's `n` choices its own draws."""
        settings = (self.frequency_penalty, self.presence_penalty, self.logit_bias)
        if not (self.temperature or any(settings)):
            return None
        draws = random.Random(None if self.seed is None else f"{self.seed} {choice}")
        return Sampling(self.temperature, self.top_p, *settings, draws)


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class TextFormat(Fields):
    type: Literal["text"]


class ChoicesRequest(Request):
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stream_options: StreamOptions = StreamOptions()


class CompletionRequest(ChoicesRequest):
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Literal[1] = 1


class Conversational(Request):
    """Settings of features that this server lacks are accepted where they turn them off."""

    chat_template_kwargs: dict[str, bool | int | float | str] = {}
    store: Literal[False] = False
    tool_choice: Literal["none", "auto"] = "none"  # with no tools, they are the same
    parallel_tool_calls: bool = False
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, str] | None = None  # comes back in the reply


class ChatRequest(ChoicesRequest, Conversational):
    messages: list[dict[str, Any]]
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    response_format: TextFormat | None = None
    modalities: list[Literal["text"]] = []


class Reasoning(Fields):
    effort: str | None = None


class TextOptions(Fields):
    format: TextFormat | None = None


class ResponseRequest(Conversational):
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    max_output_tokens: Length | None = None
    reasoning: Reasoning = Reasoning()
    text: TextOptions | None = None
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    def efforts(self) -> dict[str, str | None]:
        return super().efforts() | {"reasoning.effort": self.reasoning.effort}
