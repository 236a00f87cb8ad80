"""An answer's tokens as text, released as soon as no later token can take it back."""

from collections.abc import Sequence
from typing import NamedTuple

from ..inference.decoding import Token
from ..inference.system import System

_HALF_A_CHARACTER = "\ufffd"


class Placed(NamedTuple):
    token: Token
    offset: int  # in characters of all that was written before it


class Transcript:
    """It holds back half a character, the possible start of a stop string, and a thought."""

    def __init__(
        self, system: System, stops: Sequence[str] = (), marker: str | None = None
    ) -> None:
        """Text up to `marker` is a thought. If the model stops without one, it is the answer."""
        self.system = system
        self.stops = stops
        self.has_met_stop = False
        self.length = 0  # of all that was written
        self.thought_tokens = 0
        self._marker = marker
        self._follows_thought = False
        self._undecoded: list[int] = []
        self._held = ""
        self._tokens: list[Placed] = []

    def add(self, token: Token, is_text: bool = True) -> None:
        self._tokens.append(Placed(token, self.length))
        if is_text:
            self._undecoded.append(token.id)

    @property
    def awaits_marker(self) -> bool:
        return self._marker is not None

    def drop_thought(self) -> None:
        """All that was written is a thought, which was cut short."""
        self.thought_tokens = len(self._tokens)
        self._tokens = []
        self._undecoded = []
        self._held = ""

    def release(self, is_last: bool) -> tuple[str, list[Placed]]:
        """The text and the tokens that are new since the last release."""
        self._decode(is_last)
        if self._marker and self._marker in self._held:
            self._held = self._held.partition(self._marker)[2]
            self.thought_tokens = len(self._tokens)
            self._tokens = []
            self._marker = None
            self._follows_thought = True
        if self._marker and not is_last:
            return "", []
        if self._follows_thought:  # blank lines part the answer from it
            self._held = self._held.lstrip()
            self._follows_thought = not self._held
        text = self._take_text(is_last)
        tokens = self._tokens
        self._tokens = []
        return text, tokens

    def _decode(self, is_last: bool) -> None:
        text = self.system.decode(self._undecoded)
        if is_last or not text.endswith(_HALF_A_CHARACTER):
            self._undecoded = []
            self._held += text
            self.length += len(text)

    def _take_text(self, is_last: bool) -> str:
        held = self._held
        if found := [held.find(stop) for stop in self.stops if stop in held]:
            self.has_met_stop = True
            return held[: min(found)]
        doubtful = (
            start
            for start in range(len(held))
            if any(stop.startswith(held[start:]) for stop in self.stops)
        )
        end = len(held) if is_last else next(doubtful, len(held))
        self._held = held[end:]
        return held[:end]
