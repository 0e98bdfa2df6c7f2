"""What `/metrics` shows, in Prometheus' format."""

from collections.abc import Iterator, Mapping
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dlrm.data.encode.scan import IdCount
from dlrm.inference.predictor import Predictor
from dlrm.serving.watcher import ModelWatcher

_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)
_ROWS = (1, 4, 16, 64, 256, 1024, 4096)


class Monitor(Collector):
    def __init__(self, watcher: ModelWatcher) -> None:
        self._watcher = watcher
        self._id_counts = WeakKeyDictionary[Predictor, dict[str, IdCount]]()
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "dlrm_requests", "Calls of /predict.", ["status"], registry=registry
        )
        self.latency = Histogram(
            "dlrm_request_seconds", "Time to answer /predict.", buckets=_SECONDS, registry=registry
        )
        self.batch_rows = Histogram(
            "dlrm_batch_rows", "Rows scored together.", buckets=_ROWS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_ids(self, predictor: Predictor, counts: Mapping[str, IdCount]) -> None:
        """Each model has its own counts, since it has its own vocabularies."""
        totals = dict(counts)
        for name, (unknown, present) in self._id_counts.get(predictor, {}).items():
            totals[name] = IdCount(unknown + counts[name].unknown, present + counts[name].present)
        self._id_counts[predictor] = totals

    def collect(self) -> Iterator[Metric]:
        watcher, by = self._watcher, ["column"]
        yield CounterMetricFamily("dlrm_model_swaps", "Models swapped in.", watcher.swaps)
        is_stale = watcher.problem is not None
        yield GaugeMetricFamily("dlrm_model_stale", "1 if the run's model was refused.", is_stale)
        ids = CounterMetricFamily("dlrm_ids", "Ids scored by this model.", labels=by)
        unknown = CounterMetricFamily("dlrm_unknown_ids", "Those that it does not know.", labels=by)
        share = GaugeMetricFamily("dlrm_unknown_id_share", "Their share.", labels=by)
        for name, count in self._id_counts.get(watcher.predictor, {}).items():
            ids.add_metric([name], count.present)
            unknown.add_metric([name], count.unknown)
            share.add_metric([name], count.unknown / max(count.present, 1))
        yield from (ids, unknown, share)
