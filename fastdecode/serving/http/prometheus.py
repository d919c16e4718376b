"""The metrics that /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fastdecode.engine.engine import Engine

_LATENCY_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60)  # seconds


class _EngineStatsCollector(Collector):
    """Exports the counters that the engine keeps."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self.engine.stats
        for name, description, value in (
            ("prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.prefix_cache_query_token_count),
            ("prefix_cache_hits", "Tokens found in the prefix cache.", stats.prefix_cache_hit_token_count),
            ("preemptions", "Sequences preempted for lack of cache blocks.", stats.preemption_count),
            ("decode_passes", "Decode passes of greedy and sampled sequences.", stats.decode_pass_count),
            ("draft_tokens", "Draft tokens that were verified.", stats.draft_token_count),
            ("accepted_draft_tokens", "Draft tokens that were accepted.", stats.accepted_draft_token_count),
        ):
            yield CounterMetricFamily(f"fastdecode_{name}", description, value)
        yield GaugeMetricFamily("fastdecode_tokens_per_pass", "Tokens per decode pass.", stats.tokens_per_pass)


class PrometheusMetrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()  # not the global one, so that a process can run several apps
        registry.register(_EngineStatsCollector(engine))

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"fastdecode_{name}", description, labels, registry=registry)

        def create_histogram(name: str, description: str) -> Histogram:
            return Histogram(f"fastdecode_{name}_seconds", description, buckets=_LATENCY_BUCKETS, registry=registry)

        self.finished_requests = create_counter("requests", "Finished sequences.", "finish_reason")
        self.http_errors = create_counter("http_errors", "HTTP error responses.", "status")
        self.prompt_tokens = create_counter("prompt_tokens", "Prompt tokens of accepted requests.")
        self.generated_tokens = create_counter("generated_tokens", "Generated tokens.")
        self.first_token_latency = create_histogram("time_to_first_token", "Time from acceptance to the first token.")
        self.inter_token_latency = create_histogram("time_between_tokens", "Time between tokens of one sequence.")
        for name, description, get_value in (
            ("requests_running", "Sequences in the running batch.", lambda: engine.load.running),
            ("requests_waiting", "Sequences in the queue.", lambda: engine.load.waiting),
            ("cache_bytes", "Memory of the cache blocks that sequences hold.", lambda: engine.load.cache_bytes),
            ("cache_budget_bytes", "The limit of fastdecode_cache_bytes.", lambda: engine.cache_bytes),
        ):
            Gauge(f"fastdecode_{name}", description, registry=registry).set_function(get_value)

    def record_tokens(self, token_count: int, seconds: float, is_first: bool) -> None:
        self.generated_tokens.inc(token_count)
        (self.first_token_latency if is_first else self.inter_token_latency).observe(seconds)
