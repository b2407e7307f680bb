"""What /metrics reports. The workers' figures come with their replies, so one scrape covers a whole cluster."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from onediff_sd.serve.worker import Reply

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self, batch_size: int) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.queue_length = Gauge("onediff_queue_length", "Requests accepted and not yet answered", registry=registry)
        self.requests = Counter(
            "onediff_requests", "Image requests by HTTP status; 499 if the client left", ["status"], registry=registry
        )
        self._request_seconds = Histogram(
            "onediff_request_seconds", "From accepting a request to its images", buckets=SECONDS, registry=registry
        )
        self._queue_seconds = Histogram(
            "onediff_queue_seconds", "How long each image waited for its batch", buckets=SECONDS, registry=registry
        )
        self._batch_size = Histogram(
            "onediff_batch_size", "Of the batch of each image", buckets=range(1, batch_size + 1), registry=registry
        )
        self._captures = Counter("onediff_captures", "Graphs captured since the warm-up", registry=registry)

    def record(self, reply: Reply, seconds: float) -> None:
        self._request_seconds.observe(seconds)
        self._captures.inc(reply.new_captures)
        for image in reply.images:
            self._queue_seconds.observe(image.queue_seconds)
            self._batch_size.observe(image.batch_size)
