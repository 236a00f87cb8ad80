"""The README in a trained adapter's folder, and the example prompt that every card shows."""

import json
from string import Formatter

from jinja2 import Template

from ..data.prompting import Prompting
from ..resources import bundled

EXAMPLE_PROMPT = "Code: x = 4; y = 7; z = 1; p = y; q = z; r = x; print q. Answer:"


def local_card(prompting: Prompting) -> str:
    source = (bundled("hub_cards") / "local-adapter.md").read_text("utf-8")
    return Template(source, keep_trailing_newline=True).render(prompt=example_prompt(prompting))


def example_prompt(prompting: Prompting) -> str:
    """Python for a prompt of the kind that a model was trained on. It holds none of the rows."""
    if prompting.prompt_template:
        names = (name for _, name, _, _ in Formatter().parse(prompting.prompt_template) if name)
        prompt: object = {name: f"Your {name}" for name in names}
    elif prompting.context_column and prompting.prompt_column:
        columns = (prompting.context_column, prompting.prompt_column)
        prompt = {name: f"Your {name}" for name in columns}
    elif prompting.chat or prompting.script:
        prompt = [{"role": "user", "content": "Your message"}]
    else:
        prompt = "Your text" if prompting.answer_column else EXAMPLE_PROMPT
    return json.dumps(prompt).replace("`", r"\u0060")  # which could end the card's block of code
