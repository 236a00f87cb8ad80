"""`prisme serve`: OpenAI's API in front of the engine that `predict` uses. Start at `app.py`."""
