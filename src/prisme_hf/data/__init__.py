"""From users' files to token rows; the corpus; and text that the backbone writes."""
