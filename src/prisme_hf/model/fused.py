"""Today's editor for one token at a time, compiled by numba. It is tested against the equations.

In PyTorch a token's time goes on hundreds of small calls. Here there are none, near links are a
scan and mentions an index, so an action costs the same for each column however many there are.

Numba keeps what it compiled until this file changes, so touch it after changing one that it uses.
"""

from collections import namedtuple

import numpy as np

from . import controller, editor, reader, spelling
from .editor import LINKS, QUESTION
from .layers import EPSILON
from .memory import PADDING
from .settings import MAX_BUDGET, SLOTS
from .thinking import OPEN_ABOVE, SHUT_BELOW
from .vectors import (
    F32,
    TILE_ROWS,
    Array,
    add,
    add_product,
    affine,
    copy,
    dot,
    entry,
    exp,
    gelu,
    inner,
    joined,
    linear,
    mixture,
    multiply,
    norm,
    put,
    rms,
    scale,
    sigmoid,
    softmax,
    softplus,
    zero_rows,
    zeros,
)

# Each field is the attribute of that name in the editor's part. A layer with a bias is a pair.
Reader = namedtuple("Reader", "token_mean coder digester head_scale dual spellings")
Gate = namedtuple("Gate", "feature_mean feature_scale relevance")
Glance = namedtuple(
    "Glance",
    "read_token read_features neighbours before_look key_and_value query match distance_bias mix "
    "after_look take write",
)
Marks = namedtuple(
    "Marks",
    "read_inputs neighbours expand contract terms forget read_slot source target key "
    "distance_bias question think aim write",
)
Probe = namedtuple("Probe", "weight bias steps turn")
Controller = namedtuple("Controller", "read step mix predict slot_advantage")
# These are transposed, and `update` is in halves: the new mark's, and the gate's.
Hop = namedtuple("Hop", "say spread mix settle send cross join renew gate update_bias")
Weights = namedtuple("Weights", "reader gate glance marks hop probe controller trust window kind")
Memory = namedtuple(
    "Memory",
    "positions ids words codes keys notes glance_inputs contexts mark_inputs terms cues "
    "label_scores",
)
Dial = namedtuple("Dial", "budget pairs stops cost caution seed")
Links = namedtuple("Links", "count first say hear context keep beside groups shares")

SPARSE, DENSE, RECURRENT = range(3)
UNIFORM, FIXED, RANDOM, VALUE = range(4)


@entry
def open_column(gate: Gate, positions: Array, cues: Array, column: int, features: Array) -> bool:
    """Start a column with what the gate needs, and say whether it is open in any row."""
    is_open = False
    for row in range(len(features)):
        last = column - 1
        while last and positions[row, last] == PADDING:
            last -= 1
        positions[row, column] = positions[row, last] + 1
        standardised = _standardised(gate, features[row])
        put(cues[row, column], linear(gate.relevance[0].reshape(2, -1), standardised))
        is_open |= _relevance(gate, positions[row], cues[row], column) > SHUT_BELOW
    return is_open


@entry
def spell(
    table: Array, positions: Array, ids: Array, words: Array, column: int, vocabulary: int
) -> Array:
    """As `words_of`: set each row's word, and return the four tokens that spell it."""
    spellings = np.zeros((len(ids), 4), np.int64)
    size = table.shape[1]
    for row in range(len(ids)):
        text = _text(positions[row], column, spelling.PIECES)
        token = later = ids[row, column]
        for n in range(4):
            spellings[row, n] = min(token, vocabulary - 1)
        if token >= size:
            words[row, column] = token + 1 + (spelling.MASK + 1 if size else 0)
            continue
        word, joined_word, power = np.int64(table[2, token]), np.int64(table[0, token]), 1
        for back in range(1, len(text)):
            piece = ids[row, text[back]]
            if piece >= size or not (table[3, later] and table[4, piece]):
                break
            power = power * table[1, later] & spelling.MASK
            word = joined_word = (joined_word + table[0, piece] * power) & spelling.MASK
            later = piece
        words[row, column] = word + 1
        spellings[row, 1] = min(table[5, token], vocabulary - 1)
        low, high = 0, size
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if table[6, middle] < word else (low, middle)
        for n in range(2):
            if table[6, min(low + n, size - 1)] == word:
                spellings[row, 2 + n] = min(table[7, min(low + n, size - 1)], vocabulary - 1)
    return spellings


@entry
def read(w: Weights, memory: Memory, column: int, features: Array, spelt: Array) -> None:
    """Finish a column. `spelt` has the head's rows for each token's spellings: [rows, 4, d]."""
    size = len(w.reader.coder)
    heads = w.glance.distance_bias.shape[1]
    m = len(w.hop.say)
    for row in range(len(features)):
        text = _text(memory.positions[row], column, reader.NEIGHBOURS)
        standardised = _standardised(w.gate, features[row])
        own = norm(add(copy(spelt[row, 0]), w.reader.token_mean, -1.0))
        every = scale(mixture(np.ones(4, F32), spelt[row]), 0.25)
        every = norm(add(every, w.reader.token_mean, -1.0))
        code = _unit(linear(w.reader.coder, own))
        put(memory.codes[row, column], joined(code, _unit(linear(w.reader.coder, every))))
        put(memory.label_scores[row, column], linear(w.probe.weight, standardised))

        inputs = put(memory.glance_inputs[row, column], linear(w.glance.read_token, own))
        add(inputs, linear(w.glance.read_features, standardised), editor.FEATURE_WEIGHT)
        state = _with_neighbours(w.glance.neighbours, memory.glance_inputs[row], text)
        put(memory.contexts[row, column], _feed_forward(w.glance.before_look, state))
        both = linear(w.glance.key_and_value, norm(state))
        put(memory.keys[row, column], _norm_heads(both[: len(both) // 2], heads))
        put(memory.notes[row, column], both[len(both) // 2 :])

        inputs = joined(scale(code, size**0.5), linear(w.reader.digester, standardised))
        put(memory.mark_inputs[row, column], linear(w.marks.read_inputs, inputs))
        state = _with_neighbours(w.marks.neighbours, memory.mark_inputs[row], text)
        expanded = gelu(affine(w.marks.expand, norm(copy(state))))
        state = norm(add(state, linear(w.marks.contract, expanded), 1.0))
        terms = put(memory.terms[row, column], affine(w.marks.terms, state))
        norm(terms[:m])
        for i in range(m, 3 * m):
            terms[i] = sigmoid(terms[i])
        forget = affine(w.marks.forget, state)
        for link in range(LINKS):
            terms[5 * m + link] = -softplus(F32(-editor.FORGET_GAIN) * forget[link])


@entry
def think(
    w: Weights,
    memory: Memory,
    dial: Dial,
    rows: Array,
    columns: Array,
    hidden: Array,
    actions: Array,
) -> None:
    """Turn h into h', and count the actions, for the tokens at (`rows`, `columns`)."""
    for token in range(len(rows)):
        row, column = rows[token], columns[token]
        relevance = _relevance(w.gate, memory.positions[row], memory.cues[row], column)
        if memory.positions[row, column] == PADDING or not relevance > SHUT_BELOW:
            continue
        text = _text(memory.positions[row], column, column + 1)
        codes = memory.codes[row]
        context, copied = _glance(w.glance, memory, row, text)
        actions[token], thought, final = _act(w, memory, row, text, dial, context)
        if not actions[token]:
            continue
        d = hidden.shape[1]
        written = scale(linear(w.glance.write, context), w.trust[1])
        logits = add(written[d:], affine(w.marks.write, thought), w.trust[2])
        if len(w.probe.bias):
            scores, ids = memory.label_scores[row], memory.ids[row]
            add(logits, _votes(w.probe, scores, ids, text[: w.window], len(logits)), w.trust[3])
        code = scale(copied, w.trust[1])
        add(code, _pointed_at(w.marks, final, thought, codes, text[: w.window]), w.trust[2])
        head_scale = w.reader.head_scale[0]
        shift = scale(written[:d], editor.WRITE_GAIN * head_scale)
        add(shift, mixture(logits, w.reader.dual), 1.0)
        add(shift, mixture(code, w.reader.coder), head_scale / len(code) ** 0.5)
        add(shift, hidden[token], w.trust[0] - 1.0)
        add(hidden[token], shift, min(1.0, (relevance - SHUT_BELOW) / (OPEN_ABOVE - SHUT_BELOW)))


# The text and the gate.


@inner
def _text(positions: Array, column: int, most: int) -> Array:
    """The columns of a token's own text, back from it, whatever padding lies among them."""
    text = np.zeros(min(most, positions[column] + 1), np.int64)
    for back in range(len(text)):
        while positions[column] == PADDING:
            column -= 1
        text[back] = column
        column -= 1
    return text


@inner
def _standardised(gate: Gate, features: Array) -> Array:
    out = copy(features.reshape(-1)).reshape(features.shape)
    most = F32(reader.LARGEST_DEVIATION)
    for tap in range(len(out)):
        state = add(norm(out[tap]), gate.feature_mean[tap], -1.0)
        for i in range(len(multiply(state, gate.feature_scale[tap]))):
            state[i] = min(max(state[i], -most), most)
    return out.reshape(-1)


@inner
def _relevance(gate: Gate, positions: Array, cues: Array, column: int) -> float:
    text = _text(positions, column, editor.GATE_WINDOW)
    pooled = 0.0
    for earlier in text:
        pooled += cues[earlier, 1] / len(text)
    return cues[column, 0] + pooled + gate.relevance[1][0]


@inner
def _with_neighbours(weight: Array, inputs: Array, text: Array) -> Array:
    last = zero_rows(reader.NEIGHBOURS, inputs.shape[1])
    for back in range(len(text)):
        put(last[back], inputs[text[back]])
    return add(linear(weight, last.reshape(-1)), last[0], 1.0)


@inner
def _unit(x: Array) -> Array:
    return scale(x, 1.0 / max(np.sqrt(dot(x, x)), EPSILON))


# The glance and the probe.


@inner
def _feed_forward(layers: tuple[Array, Array], state: Array) -> Array:
    """Adds to `state`."""
    both = linear(layers[0], norm(copy(state)))
    gated = multiply(_silu(both[: len(both) // 2]), both[len(both) // 2 :])
    return add(state, linear(layers[1], gated), 1.0)


@inner
def _silu(x: Array) -> Array:
    for i in range(len(x)):
        x[i] *= sigmoid(x[i])
    return x


@inner
def _norm_heads(x: Array, heads: int) -> Array:
    size = len(x) // heads
    for head in range(heads):
        norm(x[head * size : (head + 1) * size])
    return x


@inner
def _glance(w: Glance, memory: Memory, row: int, text: Array) -> tuple[Array, Array]:
    """The state u, and the code that it copies."""
    keys, notes, words = memory.keys[row], memory.notes[row], memory.words[row]
    heads = w.distance_bias.shape[1]
    size = keys.shape[1] // heads
    u = copy(memory.contexts[row, text[0]])
    normed = norm(copy(u))
    query = scale(_norm_heads(linear(w.query, normed), heads), editor.QUERY_GAIN / size**0.5)
    query = query.reshape(heads, size)
    p = zero_rows(heads, len(text))
    for back in range(len(text)):
        key = keys[text[back]].reshape(heads, size)
        bias = w.distance_bias[min(back, editor.GLANCE_DISTANCES - 1)]
        for head in range(heads):
            score = F32(editor.DISTANCE_GAIN) * bias[head]
            for i in range(size):
                score += query[head, i] * key[head, i]
            p[head, back] = score
    match = affine(w.match, normed).reshape(heads, editor.RECENT, editor.OFFSETS)
    for recent in range(min(editor.RECENT, len(text))):
        for back in range(recent + 1, len(text)):
            if words[text[back]] == words[text[recent]]:
                for after in range(min(editor.OFFSETS, back + 1)):
                    for head in range(heads):
                        liking = match[head, recent, editor.OFFSETS - 1 - after]
                        p[head, back - after] += editor.MATCH_GAIN * liking
    for head in range(heads):
        softmax(p[head])

    found = zero_rows(heads, size)
    for back in range(len(text)):
        note = notes[text[back]].reshape(heads, size)
        for head in range(heads):
            for i in range(size):
                found[head, i] += p[head, back] * note[head, i]
    u = norm(_feed_forward(w.after_look, add(u, linear(w.mix, found.reshape(-1)), 1.0)))
    take = scale(affine(w.take, u), editor.GLANCE_COPY_GAIN)
    pointers = mixture(take[:heads], p), mixture(take[heads:], p)
    return u, _copied(pointers[0], pointers[1], memory.codes[row], text)


@inner
def _copied(of_token: Array, of_word: Array, codes: Array, text: Array) -> Array:
    """The sum of each column's two codes, by these shares."""
    size = codes.shape[1] // 2
    code = zeros(size)
    for back in range(len(text)):
        own, every = codes[text[back], :size], codes[text[back], size:]
        for i in range(size):
            code[i] += of_token[back] * own[i] + of_word[back] * every[i]
    return code


@inner
def _votes(probe: Probe, scores: Array, ids: Array, text: Array, answers: int) -> Array:
    sums, pooled, ends = zeros(len(probe.bias)), 0, 0
    for column in text:
        ends += ids[column] == probe.turn[0]
        if ends > probe.turn[1]:
            break
        add(sums, scores[column], 1.0)
        pooled += 1
    chances = softmax(add(scale(sums, 1 / max(1, pooled)), probe.bias, 1.0))
    votes = zeros(answers)
    for label in range(len(chances)):
        for step in range(editor.LABEL_TOKENS):
            after, place = probe.steps[label, step, 0], probe.steps[label, step, 1]
            if after == ids[text[0]]:
                if place >= answers:  # nothing else checks an index here
                    raise ValueError("the editor's table of labels is damaged")
                votes[max(0, place)] += chances[label]
    for answer in range(answers):
        votes[answer] = np.log1p(votes[answer] / editor.LEAST_CHANCE)
    return votes


# The actions.


@inner
def _act(
    w: Weights, memory: Memory, row: int, text: Array, dial: Dial, context: Array
) -> tuple[int, Array, Array]:
    """Action after action: how many, the last one's thought, and the marks that it left."""
    m = len(w.hop.say)
    size = w.marks.read_slot.shape[1]
    slots = zero_rows(SLOTS, size)
    total, edit = zeros(size + controller.SIGNALS), zeros(size + controller.SIGNALS)
    marked = text[: w.window]
    links = _links(memory.terms[row], memory.words[row], memory.ids[row], marked, m)
    now = links.first
    for step in range(dial.budget):
        source, target = _scheduled(dial, step, len(text) - 1)
        if dial.stops:
            best_source, best_target, worth = _forecast(
                w.controller, context, slots, total, edit, dial.budget - step, dial
            )
            if worth <= 0:
                return step, total[:size], now
            if dial.pairs == VALUE:
                source, target = best_source, best_target
        evenly = scale(np.ones(SLOTS, F32), 1 / SLOTS)
        if w.kind == RECURRENT:
            slot, named = total[:size], mixture(evenly, w.marks.source)
        else:
            slot, named = slots[source], w.marks.source[source]
        condition = add(linear(w.marks.read_slot, slot), named, 1.0)
        openness = w.marks.target[target] if w.kind == SPARSE else mixture(evenly, w.marks.target)
        signals = _hop(w.hop, now, links, condition, openness)
        after = joined(_thought(w.marks, now, links.count), signals)
        edit, total = add(copy(after), total, -1.0), after
        if w.kind == SPARSE:
            add(slots[target], edit, 1.0)
        elif w.kind == DENSE:
            for each in range(SLOTS):
                add(slots[each], edit, 1 / SLOTS)
    return dial.budget, total[:size], now


@inner
def _scheduled(dial: Dial, step: int, position: int) -> tuple[int, int]:
    """The pair of the uniform, the fixed or the random router."""
    if dial.pairs != RANDOM:
        return (0, 1) if dial.pairs == FIXED else (step, step + 1)
    bits = (dial.seed * 0x3779B1 + position * 0x85EBCA6B + step * 0xC2B2AE35) & 0xFFFFFFFF
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    bits ^= bits >> 16
    return bits % SLOTS, (bits % SLOTS + 1 + bits // SLOTS % (SLOTS - 1)) % SLOTS


@inner
def _forecast(
    w: Controller,
    context: Array,
    slots: Array,
    total: Array,
    edit: Array,
    horizon: int,
    dial: Dial,
) -> tuple[int, int, float]:
    """The controller's best pair, and what going on is worth."""
    size = slots.shape[1]
    lengths = zeros(2)
    lengths[0] = np.log1p(np.sqrt(dot(total[:size], total[:size])))
    lengths[1] = np.log1p(np.sqrt(dot(edit[:size], edit[:size])))
    glanced = scale(rms(copy(context)), 1.0 if lengths[0] == 0 else 0.0)
    thoughts = scale(joined(glanced, rms(copy(total[:size]))), controller.THOUGHT_GAIN)
    signals = scale(joined(total[size:], edit[size:]), controller.SIGNAL_GAIN)
    hidden = _silu(add(linear(w.read, joined(joined(thoughts, lengths), signals)), w.step[0], 1.0))
    predicted = affine(w.predict, add(hidden, _silu(affine(w.mix, hidden)), 1.0))

    advantage = predicted[2 * MAX_BUDGET :].reshape(2, SLOTS)
    for slot in range(SLOTS):
        own = linear(w.slot_advantage, rms(copy(slots[slot])))
        advantage[0, slot] += own[0]
        advantage[1, slot] += own[1]
    source, target = 0, 1
    for i in range(SLOTS):
        for j in range(SLOTS):
            best = advantage[0, source] + advantage[1, target]
            if i != j and advantage[0, i] + advantage[1, j] > best:
                source, target = i, j
    worth = -np.inf
    for k in range(horizon):
        net = predicted[k] - dial.caution * softplus(predicted[MAX_BUDGET + k])
        worth = max(worth, net - dial.cost * (k + 1))
    mean = dot(advantage.reshape(-1), np.ones(2 * SLOTS, F32)) / SLOTS
    return source, target, worth + advantage[0, source] + advantage[1, target] - mean


@inner
def _links(terms: Array, words: Array, ids: Array, text: Array, m: int) -> Links:
    """Rows count back from the token, and are padded to whole tiles."""
    count = len(text)
    rows = count + -count % TILE_ROWS
    first, say, hear = zero_rows(rows, m), zero_rows(rows, m), zero_rows(rows, m)
    context, keep = zero_rows(rows, 2 * m), zero_rows(rows, LINKS)
    for back in range(count):
        own = terms[text[back]]
        put(first[back], own[:m])
        add(say[back], own[m : 2 * m], 0.5)
        add(hear[back], own[2 * m : 3 * m], 2.0)
        put(context[back], own[3 * m : 5 * m])
        for link in range(LINKS):
            keep[back, link] = exp(own[5 * m + link])

    # For words and then for tokens: each column's group of mentions, and one over its others.
    beside = np.full((2, count), -1)  # a word's previous mention, and its next
    groups, shares = np.zeros((2, count), np.int64), zero_rows(2, count)
    for kind in range(2):
        every = ids if kind else words
        names, sizes = np.zeros(count, np.int64), zeros(count)
        for back in range(count):
            names[back] = every[text[back]]
            later = back - 1
            while later >= 0 and names[later] != names[back]:
                later -= 1
            groups[kind, back] = back if later < 0 else groups[kind, later]
            sizes[groups[kind, back]] += 1
            if later >= 0 and not kind:
                beside[0, later], beside[1, back] = back, later
        for back in range(count):
            shares[kind, back] = 1 / max(1, sizes[groups[kind, back]] - 1)
    return Links(count, first, say, hear, context, keep, beside, groups, shares)


@inner
def _hop(w: Hop, now: Array, links: Links, condition: Array, openness: Array) -> Array:
    """Update the marks in place. Returns how far they moved, on average and at most."""
    rows, m = now.shape
    said = add_product(zero_rows(rows, m), now, w.say)
    multiply(said.reshape(-1), links.say.reshape(-1))
    told = _near(said, links.keep, links.count)
    mixed = add(_repeated(condition, rows).reshape(-1), links.context.reshape(-1), 1.0)
    add_product(add_product(mixed.reshape(rows, 2 * m), now, w.mix[:m]), told, w.mix[m:])
    local = add_product(copy(now.reshape(-1)).reshape(rows, m), told, w.spread)
    _norm_rows(add_product(local, gelu(mixed).reshape(rows, 2 * m), w.settle))

    heard = _mentions(add_product(zero_rows(rows, m), local, w.send), links)
    multiply(heard.reshape(-1), links.hear.reshape(-1))
    both = add_product(add_product(zero_rows(rows, 2 * m), local, w.join[:m]), heard, w.join[m:])
    gelu(both.reshape(-1))
    add(local.reshape(-1), _repeated(w.update_bias[:m], rows).reshape(-1), 1.0)
    _norm_rows(add_product(add_product(local, heard, w.cross), both, w.renew))
    gate = _repeated(add(copy(openness), w.update_bias[m:], 1.0), rows)
    moves, new, old = (
        add_product(gate, both, w.gate).reshape(-1),
        local.reshape(-1),
        now.reshape(-1),
    )
    for i in range(len(moves)):
        moves[i] = sigmoid(moves[i]) * (new[i] - old[i])
    add(old, moves, 1.0)

    signals = zeros(controller.SIGNALS)
    for back in range(links.count):
        moved = dot(gate[back], gate[back]) / F32(m)
        signals[0] += moved / F32(links.count)
        signals[1] = max(signals[1], moved)
    signals[0], signals[1] = np.sqrt(signals[0]), np.sqrt(signals[1])
    return signals


@inner
def _repeated(x: Array, rows: int) -> Array:
    out = zero_rows(rows, len(x))
    for row in range(rows):
        for i in range(len(x)):
            out[row, i] = x[i]
    return out


@inner
def _norm_rows(x: Array) -> None:
    for row in range(len(x)):
        norm(x[row])


@inner
def _near(said: Array, keep: Array, count: int) -> Array:
    told = zero_rows(len(said), said.shape[1])
    part = said.shape[1] // LINKS
    for back in range(count - 1):
        for link in range(LINKS):
            start = back if link < LINKS // 2 else count - 1 - back
            to = start + 1 if link < LINKS // 2 else start - 1
            for i in range(np.uint64(link * part), np.uint64((link + 1) * part)):
                told[to, i] = keep[start, link] * told[start, i] + said[start, i]
    return told


@inner
def _mentions(sent: Array, links: Links) -> Array:
    beside, groups, shares = links.beside, links.groups, links.shares
    heard, sums = zero_rows(len(sent), sent.shape[1]), zero_rows(len(sent), sent.shape[1])
    part = sent.shape[1] // LINKS
    for kind in range(2):
        neighbourly = range(np.uint64(kind * part), np.uint64((kind + 1) * part))
        shared = range(np.uint64((kind + 2) * part), np.uint64((kind + 3) * part))
        for back in range(links.count):
            other, group = beside[kind, back], groups[kind, back]
            if other >= 0:
                for i in neighbourly:
                    heard[back, i] = sent[other, i]
            for i in shared:
                sums[group, i] += sent[back, i]
        for back in range(links.count):
            group, share = groups[kind, back], shares[kind, back]
            for i in shared:
                heard[back, i] = (sums[group, i] - sent[back, i]) * share
    return heard


@inner
def _thought(w: Marks, now: Array, count: int) -> Array:
    m = now.shape[1]
    question = linear(w.question, put(zeros(QUESTION * m), now[: min(count, QUESTION)].reshape(-1)))
    found = zero_rows(LINKS, m)
    for link in range(LINKS):
        put(found[link], mixture(_attention(w, link, now[:count], w.key[link]), now))
    return joined(question, gelu(affine(w.think, joined(found.reshape(-1), question))))


@inner
def _attention(w: Marks, link: int, now: Array, query: Array) -> Array:
    scores = linear(now, query)
    for back in range(len(scores)):
        distance = min(back, editor.MARK_DISTANCES - 1)
        scores[back] += F32(editor.DISTANCE_GAIN) * w.distance_bias[distance, link]
    return softmax(scores)


@inner
def _pointed_at(w: Marks, now: Array, thought: Array, codes: Array, text: Array) -> Array:
    aim = affine(w.aim, thought)
    pointer = _attention(w, np.int64(0), now[: len(text)], scale(aim[:-2], 0.5))
    of_token = scale(copy(pointer), editor.MARK_COPY_GAIN * softplus(aim[-2]))
    return _copied(of_token, scale(pointer, editor.MARK_COPY_GAIN * softplus(aim[-1])), codes, text)
