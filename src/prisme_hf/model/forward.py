"""The forward pass that both forms share: decoder, editor, head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache as memoised
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .backbone import final_state, finish, head_weight_of, logits_of, nearest_tokens
from .cache import EditorCache, Tokens
from .call import Call, positions_with_loss, wanted_positions
from .errors import UnsupportedError
from .features import features_of, layers_for
from .routers import Head, RandomRouter, Router, router_class
from .settings import check_budget
from .thinking import Editor
from .versions import CACHE


@dataclass
class PrismeOutput(CausalLMOutputWithPast):
    """`actions_taken` has one count per row of `logits`: [batch, positions]."""

    actions_taken: Tensor | None = None
    aux_loss: Tensor | None = None  # these two come from a mixture of experts
    router_logits: tuple[Tensor, ...] | None = None


class SequenceEditors(NamedTuple):
    """Several adapters in one batch. A sequence whose name has no editor is left as it is."""

    names: Sequence[str]  # one for each sequence
    editors: Mapping[str, Editor]


@dataclass(frozen=True)
class Parts:
    """What a form hands over. `editor` is None while an adapter is disabled."""

    lm: PreTrainedModel
    decoder: nn.Module
    editor: Editor | SequenceEditors | None

    def editors(self) -> list[Editor]:
        if isinstance(self.editor, SequenceEditors):
            return list(self.editor.editors.values())
        return [] if self.editor is None else [self.editor]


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
    past_key_values: Cache | None = None,
    **kwargs: Any,
) -> PrismeOutput | tuple[Any, ...]:
    """A causal LM's forward, with a dial.

    `budget` caps each token's actions and `router` chooses them; both default to the config's. In
    training mode, with neither given, a budget is drawn from `training_budgets` and routes are
    random; and given `labels`, only the positions that have a loss think.
    `token_mask` marks the new tokens that are not padding, where `attention_mask` is 4D.
    `past_key_values` is the older name of `cache`.
    """
    parts = self.prisme_parts()
    as_tuple = kwargs.pop("return_dict", None) is False
    is_generated = kwargs.pop("is_generated", False)
    decoded, actions = decode(
        parts,
        input_ids,
        attention_mask=attention_mask,
        position_ids=position_ids,
        cache=cache,
        past_key_values=past_key_values,
        inputs_embeds=inputs_embeds,
        use_cache=use_cache,
        logits_to_keep=logits_to_keep,
        budget=budget,
        router=router,
        token_mask=token_mask,
        is_generated=is_generated,
        has_loss=positions_with_loss(labels, kwargs.get("shift_labels")),
        **kwargs,
    )
    finished = finish(parts.lm, decoded, labels=labels, logits_to_keep=logits_to_keep, **kwargs)
    output = PrismeOutput(
        loss=finished.loss,
        logits=finished.logits,
        hidden_states=decoded.hidden_states,
        attentions=decoded.attentions,
        actions_taken=actions,
        aux_loss=finished.get("aux_loss"),
        router_logits=finished.get("router_logits"),
        **{CACHE: decoded.get(CACHE)},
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
    if kwargs.get("next_sequence_length") == 1 and not kwargs.get("is_first_iteration"):
        inputs["is_generated"] = True
    return inputs | {"budget": budget, "router": router, "token_mask": attention_mask}


def decode(
    parts: Parts,
    input_ids: Tensor | None = None,
    *,
    cache: Cache | None = None,
    past_key_values: Cache | None = None,
    logits_to_keep: int | Tensor = 0,
    budget: int | None = None,
    router: str | None = None,
    token_mask: Tensor | None = None,
    is_generated: bool = False,
    has_loss: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, Tensor]:
    """The decoder's output, edited at the positions whose logits are wanted, and their actions."""
    cache = kwargs[CACHE] = past_key_values if cache is None else cache
    past_length = 0 if cache is None else cache.get_seq_length()
    if isinstance(past_length, Tensor):
        past_length = past_length.clone()  # a static cache counts in place
    asked = kwargs.get("output_hidden_states")
    asked = parts.lm.config.output_hidden_states if asked is None else asked
    if layers := layers_for(parts.lm, [editor.taps for editor in parts.editors()]):
        kwargs["output_hidden_states"] = layers if asked is False else True
    with torch.set_grad_enabled(parts.editor is None and torch.is_grad_enabled()):
        decoded = parts.decoder(input_ids=input_ids, **kwargs | {"return_dict": True})
    hidden = final_state(parts.lm, decoded)
    if parts.editor is None:
        return decoded, torch.zeros_like(wanted_positions(hidden, logits_to_keep))
    call = Call(
        ids=nearest_tokens(parts.lm, kwargs["inputs_embeds"]) if input_ids is None else input_ids,
        hidden=hidden,
        features=partial(features_of, parts.lm, decoded),
        mask=kwargs.get("attention_mask") if token_mask is None else token_mask,
        position_ids=kwargs.get("position_ids"),
        logits_to_keep=logits_to_keep,
        is_generated=is_generated,
        has_loss=has_loss,
    )
    edit = _edit_sequences if isinstance(parts.editor, SequenceEditors) else _edit
    edited, actions = edit(parts, decoded.get(CACHE), past_length, call, budget, router)
    if asked is False:
        decoded.hidden_states = decoded["hidden_states"] = None
    elif decoded.hidden_states and decoded.hidden_states[-1] is decoded.last_hidden_state:
        decoded.hidden_states = (*decoded.hidden_states[:-1], edited)
    decoded.last_hidden_state = edited
    return decoded, actions


def refuse_continuous_batching(self: Any, *_: Any, **__: Any) -> None:
    raise NotImplementedError(
        "PRISME does not support continuous batching (generate_batch), whose paged cache has no "
        "place for the editor's memory; use generate on a padded batch"
    )


@torch.compiler.disable
def _edit_sequences(
    parts: Parts, cache: Cache | None, past_length: int | Tensor, call: Call, *dial: Any
) -> tuple[Tensor, Tensor]:
    """Each editor sees only its own sequences, which beams and samples never leave."""
    assert isinstance(parts.editor, SequenceEditors)
    names, editors = parts.editor
    hidden = call.hidden
    if len(names) != len(hidden):
        raise UnsupportedError(f"adapter_names has {len(names)} names for {len(hidden)} rows")
    call = call._replace(features=memoised(call.features))
    edited = list(hidden.split(1))
    actions = list(torch.zeros_like(call.ids, device=hidden.device).split(1))
    for name, editor in editors.items():
        sequences = [sequence for sequence, named in enumerate(names) if named == name]
        own = call.of_sequences(name, sequences)
        states, taken = _edit(replace(parts, editor=editor), cache, past_length, own, *dial)
        if taken.shape != states.shape[:2] or not isinstance(own.logits_to_keep, int):
            places = wanted_positions(states, own.logits_to_keep)
            taken = taken.new_zeros(states.shape[:2]).put(places, taken)
        for sequence, *results in zip(sequences, states.split(1), taken.split(1), strict=True):
            edited[sequence], actions[sequence] = results
    wanted = wanted_positions(hidden, call.logits_to_keep)
    return torch.cat(edited), torch.cat(actions).take(wanted)


@torch.compiler.disable  # how many tokens act depends on the data
def _edit(
    parts: Parts,
    cache: Cache | None,
    past_length: int | Tensor,
    call: Call,
    budget: int | None,
    router_name: str | None,
) -> tuple[Tensor, Tensor]:
    editor = parts.editor
    hidden = call.hidden
    past_length = int(past_length)
    assert isinstance(editor, Editor)
    head_weight = head_weight_of(parts.lm)
    head_weight = head_weight.detach() if torch.is_grad_enabled() else head_weight
    router, budget = _read_dial(editor, partial(logits_of, parts.lm), budget, router_name, hidden)
    layer = None if cache is None else EditorCache.within(cache, past_length, call.share)
    is_learning = editor.training and torch.is_grad_enabled()
    if layer and not is_learning and call.is_decoding_step():
        tokens = Tokens(call.ids.to(hidden.device), call.features(editor.taps))
        if budget:
            layer.step(editor, head_weight, tokens)
        else:
            layer.postpone(tokens)
        return layer.think(hidden, router, budget)

    tokens = call.tokens(editor.taps)
    ids, features, attention_mask, starts = tokens.in_full()
    wanted = wanted_positions(hidden, call.logits_to_keep)
    if is_learning and not editor.is_centred:  # in someone else's training loop
        editor.fit_normalisation(head_weight, ids[attention_mask], features[attention_mask])
    if budget == 0:
        actions = torch.zeros_like(wanted)
        if layer:
            layer.postpone(tokens)
    else:
        memory = (
            layer.remember(editor, head_weight, tokens)
            if layer
            else editor.encode_tokens(head_weight, ids, features, attention_mask, starts)
        )
        if (
            is_learning
            and call.has_loss is not None
            and call.has_loss.shape == attention_mask.shape
        ):
            attention_mask = attention_mask & call.has_loss.to(attention_mask.device)
        attention_mask = attention_mask.flatten()
        flat = hidden.flatten(0, 1)
        at = (
            torch.zeros_like(attention_mask).index_fill_(0, wanted.flatten(), True) & attention_mask
        ).nonzero()[:, 0]
        sequences = at // hidden.shape[1]
        positions = at % hidden.shape[1] + past_length
        counts = torch.zeros_like(attention_mask, dtype=torch.long)
        edited, counts[at] = editor.think(memory, sequences, positions, flat[at], router, budget)
        hidden = flat.index_copy(0, at, edited).view_as(hidden)
        actions = counts[wanted]
    if is_learning:
        # Distributed training wants a gradient for every weight, the unused controller's too.
        hidden = hidden + 0 * sum(weight.sum() for weight in editor.parameters())
    return hidden, actions


def _read_dial(
    editor: Editor, head: Head, budget: int | None, router: str | None, hidden: Tensor
) -> tuple[Router, int]:
    settings = editor.settings
    if editor.training and torch.is_grad_enabled() and budget is None and router is None:
        drawn = settings.training_budgets[int(torch.randint(len(settings.training_budgets), ()))]
        seeds = torch.randint(2**31, hidden.shape[:2], device=hidden.device).flatten()
        return RandomRouter(editor, head, seeds), drawn
    chosen = router_class(settings.router if router is None else router)
    return chosen(editor, head), check_budget(settings.budget if budget is None else budget)
