"""What `/metrics` tells Prometheus. Labels come from the server, and never from a client."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .pending import PendingRequest
from .scheduler import Scheduler

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, label: str = "model") -> Counter:
            return Counter(name, meaning, [label], "prisme", registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                name, meaning, ["model"], "prisme", registry=registry, buckets=_SECONDS
            )

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, [], "prisme", registry=registry)

        self.requests = counter("requests", "Requests for answers that have ended.", "status")
        self._prompt_tokens = counter("prompt_tokens", "Tokens of accepted prompts.")
        self._cached_tokens = counter(
            "cached_tokens", "Tokens of prompts that were not read again."
        )
        self._new_tokens = counter("generated_tokens", "Tokens generated.")
        self._actions = counter("actions", "Actions that editors took.")
        self._seconds = histogram("request_seconds", "From a request to the end of its reply.")
        self._first = histogram("first_token_seconds", "From a request to its first token.")
        gauge("running", "Answers being generated.").set_function(lambda: scheduler.running)
        gauge("waiting", "Answers in the queue.").set_function(lambda: len(scheduler.waiting))

    def note(self, job: PendingRequest, started: float) -> None:
        self.requests.labels(job.status).inc()
        self._prompt_tokens.labels(job.model).inc(job.prompt_tokens)
        self._cached_tokens.labels(job.model).inc(job.cached_tokens)
        self._new_tokens.labels(job.model).inc(job.new_tokens)
        self._actions.labels(job.model).inc(job.actions)
        if job.status == 200:
            self._seconds.labels(job.model).observe(time.monotonic() - started)
        if job.first_token_at:
            self._first.labels(job.model).observe(job.first_token_at - started)
