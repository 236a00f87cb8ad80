"""The forward pass that both forms share: decoder, editor, head."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils.deprecation import deprecate_kwarg

from .backbone import finish, logits_of, nearest_tokens
from .cache import remember
from .editor import Editor
from .routers import RandomRouter, Router, router_class
from .settings import check_budget


@dataclass
class PrismeOutput(CausalLMOutputWithPast):
    """`actions_taken` has one count per row of `logits`: [batch, positions]."""

    actions_taken: Tensor | None = None


@dataclass(frozen=True)
class Parts:
    """What a form hands over. `editor` is None while an adapter is disabled."""

    lm: PreTrainedModel
    decoder: nn.Module
    editor: Editor | None


@deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
def forward(
    self: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    cache: Cache | None = None,
    inputs_embeds: Tensor | None = None,
    labels: Tensor | None = None,
    use_cache: bool | None = None,
    logits_to_keep: int | Tensor = 0,
    budget: int | None = None,
    router: str | None = None,
    token_mask: Tensor | None = None,
    **kwargs: Any,
) -> PrismeOutput | tuple[Any, ...]:
    """A causal LM's forward, with a dial.

    `budget` caps each token's actions and `router` chooses them; both default to the config's. In
    training mode, with neither given, a budget is drawn from `training_budgets` and routes are
    random. `token_mask` marks the new tokens that are not padding, where `attention_mask` is 4D.
    """
    parts = self.prisme_parts()
    as_tuple = kwargs.pop("return_dict", None) is False
    decoded, actions = decode(
        parts,
        input_ids,
        attention_mask=attention_mask,
        position_ids=position_ids,
        cache=cache,
        inputs_embeds=inputs_embeds,
        use_cache=use_cache,
        logits_to_keep=logits_to_keep,
        budget=budget,
        router=router,
        token_mask=token_mask,
        **kwargs,
    )
    finished = finish(parts.lm, decoded, labels=labels, logits_to_keep=logits_to_keep, **kwargs)
    output = PrismeOutput(
        loss=finished.loss,
        logits=finished.logits,
        cache=decoded.cache,
        hidden_states=decoded.hidden_states,
        attentions=decoded.attentions,
        actions_taken=actions,
    )
    return output.to_tuple() if as_tuple else output


def prepare_inputs_for_generation(
    self: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    budget: int | None = None,
    router: str | None = None,
    **kwargs: Any,
) -> dict[str, Any]:
    """`generate` accepts the keywords named here."""
    lm = self.prisme_parts().lm
    inputs = type(lm).prepare_inputs_for_generation(
        lm, input_ids, attention_mask=attention_mask, inputs_embeds=inputs_embeds, **kwargs
    )
    # For a static cache the mask has just been made 4D, so the editor gets the plain one apart.
    if attention_mask is None:
        new = (
            inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
        )
        attention_mask = torch.ones(new.shape[:2], dtype=torch.bool, device=new.device)
    return inputs | {"budget": budget, "router": router, "token_mask": attention_mask}


@deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
def decode(
    parts: Parts,
    input_ids: Tensor | None = None,
    *,
    logits_to_keep: int | Tensor = 0,
    budget: int | None = None,
    router: str | None = None,
    token_mask: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, Tensor]:
    """The decoder's output, edited at the positions whose logits are wanted, and their actions."""
    cache = kwargs.get("cache")
    past_length = 0 if cache is None else cache.get_seq_length()
    if isinstance(past_length, Tensor):
        past_length = past_length.clone()  # a static cache counts in place
    with torch.set_grad_enabled(parts.editor is None and torch.is_grad_enabled()):
        decoded = parts.decoder(input_ids=input_ids, **kwargs | {"return_dict": True})
    hidden = decoded.last_hidden_state
    wanted = _wanted_positions(hidden, logits_to_keep)
    if parts.editor is None:
        return decoded, torch.zeros_like(wanted)
    if input_ids is None:
        input_ids = nearest_tokens(parts.lm, kwargs["inputs_embeds"])
    real = _real_tokens(hidden, kwargs.get("attention_mask") if token_mask is None else token_mask)
    position_ids = kwargs.get("position_ids")
    starts = None if position_ids is None else (position_ids == 0).to(hidden.device)
    dial = (budget, router)
    decoded.last_hidden_state, actions = _edit(
        parts, decoded.cache, past_length, input_ids, hidden, real, starts, wanted, *dial
    )
    return decoded, actions


@torch.compiler.disable  # how many tokens act depends on the data
def _edit(
    parts: Parts,
    cache: Cache | None,
    past_length: int | Tensor,
    input_ids: Tensor,
    hidden: Tensor,
    real: Tensor,
    starts: Tensor | None,
    wanted: Tensor,
    budget: int | None,
    router_name: str | None,
) -> tuple[Tensor, Tensor]:
    editor, head = parts.editor, partial(logits_of, parts.lm)
    assert editor is not None
    learning = editor.training and torch.is_grad_enabled()
    head_rows = parts.lm.get_output_embeddings().weight.detach()
    tokens = head_rows[input_ids.to(head_rows.device)].to(hidden.device)
    router: Router
    if learning and budget is None and router_name is None:  # someone else's training loop
        if not editor.is_centred:
            editor.centre(tokens[real], hidden[real])
        budgets = editor.settings.training_budgets
        budget = budgets[int(torch.randint(len(budgets), ()))]
        router = RandomRouter(editor, head, torch.randint_like(wanted.flatten(), 2**31))
    else:
        budget = check_budget(editor.settings.budget if budget is None else budget)
        name = editor.settings.router if router_name is None else router_name
        router = router_class(name)(editor, head)

    actions = torch.zeros(real.numel(), dtype=torch.long, device=hidden.device)
    if budget or cache is not None:
        memory = remember(editor, cache, int(past_length), tokens, hidden, real, starts)
    if budget:
        chosen = torch.zeros_like(real).flatten().index_fill_(0, wanted.flatten(), True)
        at = (chosen & real.flatten()).nonzero()[:, 0]
        rows, columns = at // real.shape[1], at % real.shape[1] + int(past_length)
        flat = hidden.flatten(0, 1)
        edited, actions[at] = editor.think(memory, rows, columns, flat[at], router, budget)
        hidden = flat.index_copy(0, at, edited).view_as(hidden)
    if learning:
        # Distributed training wants a gradient for every weight, the unused controller's too.
        hidden = hidden + 0 * sum(weight.sum() for weight in editor.parameters())
    return hidden, actions[wanted]


def _wanted_positions(hidden: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """Indices into the flattened batch, in the shape that the logits will have."""
    grid = torch.arange(hidden.shape[0] * hidden.shape[1], device=hidden.device)
    grid = grid.view(hidden.shape[:2])
    if isinstance(logits_to_keep, int):
        return grid[:, -logits_to_keep:]
    if logits_to_keep.ndim == 1:
        return grid[:, logits_to_keep]
    if logits_to_keep.dtype == torch.bool:
        return grid[logits_to_keep]
    return grid.take_along_dim(logits_to_keep, 1)


def _real_tokens(hidden: Tensor, mask: Any) -> Tensor:
    if mask is None:
        return torch.ones(hidden.shape[:2], dtype=torch.bool, device=hidden.device)
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise ValueError(
            "the editor cannot read a 4D attention mask: also pass token_mask, [batch, positions], "
            "and mark packed texts by position_ids that restart at 0"
        )
    return mask[:, -hidden.shape[1] :].to(hidden.device, torch.bool)
