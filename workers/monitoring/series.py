"""Metric families with bounded labels, filled in bulk and exposed through prometheus-client."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

OTHER = "other"
_STEPS_OF_A_DECADE = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8)
_USUAL_SECONDS = (round(step * decade, 3) for decade in (0.1, 1, 10) for step in _STEPS_OF_A_DECADE)
CALL_BOUNDS = (0.005, 0.01, 0.015, 0.02, 0.03, 0.045, 0.07, *_USUAL_SECONDS, 100, 140, 200, 300, 600, 1200, 3600)
"""For the seconds that calls take. A quantile may be off by its bucket's width, which is about a quarter where most
calls lie. With the doubling buckets that OpenTelemetry advises, it could read as twice the truth."""

Labels = tuple[str, ...]


def bounded(value: str, known: Collection[str]) -> str:
    return value if value in known else OTHER


class BoundedCounter:
    """A counter whose labels each take a closed set of values. Any other value counts as `other`.

    Series start at zero, because `increase()` cannot see the increment that creates one.
    """

    def __init__(self, name: str, meaning: str, labels: Mapping[str, Collection[str]]) -> None:
        self._name = name
        self._meaning = meaning
        self._labels = labels
        self._values: dict[Labels, float] = dict.fromkeys(product(*labels.values()), 0)

    @staticmethod
    def of_labels(name: str, meaning: str, labels: Sequence[str]) -> "BoundedCounter":
        """For a user that bounds the values itself, and calls `start` for each series."""
        return BoundedCounter(name, meaning, dict.fromkeys(labels, ()))

    def start(self, labels: Labels) -> None:
        self._values.setdefault(labels, 0)

    def add(self, labels: Labels, amount: float = 1) -> None:
        if amount <= 0:
            return
        if labels not in self._values:
            labels = tuple(map(bounded, labels, self._labels.values()))
        self._values[labels] = self._values.get(labels, 0) + amount

    def add_all(self, amounts: Mapping[tuple[str, str], int] | Mapping[tuple[str, str, str], int]) -> None:
        for labels, amount in amounts.items():
            self.add(labels, amount)

    def family(self) -> Metric:
        family = CounterMetricFamily(self._name, self._meaning, labels=list(self._labels))
        for labels, value in self._values.copy().items():
            family.add_metric(labels, value)
        return family


class BoundedHistogram:
    """A histogram that takes a whole batch at once: one sort, then one bisection a bucket."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float], labels: Mapping[str, Collection[str]]) -> None:
        self._name = name
        self._meaning = meaning
        self._bounds = [*bounds, float("inf")]
        self._labels = labels
        self._empty: tuple[list[int], float] = ([0] * len(self._bounds), 0.0)
        self._values = dict.fromkeys(product(*labels.values()), self._empty)

    @staticmethod
    def of_labels(name: str, meaning: str, bounds: Sequence[float], labels: Sequence[str]) -> "BoundedHistogram":
        """For a user that bounds the values itself, and calls `start` for each series."""
        return BoundedHistogram(name, meaning, bounds, dict.fromkeys(labels, ()))

    def start(self, labels: Labels) -> None:
        self._values.setdefault(labels, self._empty)

    def observe(self, labels: Labels, values: Iterable[float]) -> None:
        ordered = sorted(values)
        if not ordered:
            return
        if labels not in self._values:
            labels = tuple(map(bounded, labels, self._labels.values()))
        counts, total = self._values.get(labels, self._empty)
        counts = [count + bisect_right(ordered, bound) for count, bound in zip(counts, self._bounds, strict=True)]
        # Replaced whole, so that a scrape from another thread never sees half an update.
        self._values[labels] = (counts, total + sum(ordered))

    def family(self) -> Metric:
        family = HistogramMetricFamily(self._name, self._meaning, labels=list(self._labels))
        bounds = [floatToGoString(bound) for bound in self._bounds]  # type: ignore[no-untyped-call]
        for labels, (counts, total) in self._values.copy().items():
            family.add_metric(labels, list(zip(bounds, counts, strict=True)), total)
        return family
