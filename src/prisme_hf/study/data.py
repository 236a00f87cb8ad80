"""The data stage."""

from ..data.corpus import build_corpus
from ..data.tokenizer import train_tokenizer
from ..data.written import write_ordinary_text
from ..ranks import WAIT_SECONDS
from ..scoring.loading import load_lm, load_tokenizer, read_lm, resolve_name
from ..storage import exclusive, replacing
from .folder import Run


def build_data(run: Run) -> None:
    """All that needs a network: the task, the corpus, the tokenizer and a pretrained backbone."""
    config = run.config
    pretrained = config.backbone.pretrained
    vocab_size = config.backbone.vocab_size
    with exclusive(run.folder / "data", WAIT_SECONDS):
        if run.has_data():
            return
        if pretrained:  # into the Hub's cache, where offline nodes find it
            read_lm(resolve_name(pretrained))
        if not run.task.is_built():
            run.task.build()
        texts = [] if pretrained else run.task.tokenizer_texts()
        if config.data.writes_text:
            lm = load_lm(run.backbone, config.backbone.dtype)
            words = load_tokenizer(run.backbone)
            write_ordinary_text(run.written, lm, words, run.task.prompting(words))
        if config.corpus:
            build_corpus(run.corpus, config.corpus, pretrained or vocab_size, texts)
            return
        tokenizer = load_tokenizer(pretrained) if pretrained else train_tokenizer(texts, vocab_size)
        with replacing(run.tokenizer) as scratch:
            tokenizer.save_pretrained(scratch)
