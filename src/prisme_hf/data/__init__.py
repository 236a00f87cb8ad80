"""The suite, the corpus, the tokenizer and users' files."""
