import pytest

import iterstate as its

torch = pytest.importorskip("torch")
tm = pytest.importorskip("torchmetrics")

SCORES = torch.rand(6, 8, generator=torch.Generator().manual_seed(0))
LABELS = (torch.rand(6, 8, generator=torch.Generator().manual_seed(1)) > 0.5).long()


def collection():
    names = "Accuracy", "Precision", "Recall", "AUROC"
    return tm.MetricCollection({name: getattr(tm, name)("binary") for name in names})


def persistent():
    (metric := tm.Accuracy("binary")).persistent(True)
    return metric


class Holder:
    def __init__(self, metric):
        self.metric = metric
        self.state_dict, self.load_state_dict = metric.state_dict, metric.load_state_dict


METRICS = {
    "sums": lambda: tm.Accuracy("binary"),
    "lists": lambda: tm.AUROC("binary"),
    "persistent": persistent,
    "collection": collection,
    "composed": lambda: tm.Accuracy("binary") + tm.Recall("binary"),
    "running": lambda: tm.wrappers.Running(tm.Accuracy("binary"), window=4),
    "extremes": lambda: tm.MinMaxMetric(tm.Accuracy("binary")),
    "tracker": lambda: tm.MetricTracker(collection(), maximize=True),
}


def unregistered(metric):
    (module := torch.nn.Module()).metrics = {"train": [metric]}
    return module


PLACES = [lambda x: x, lambda x: torch.nn.ModuleDict({"inner": x}), Holder, unregistered]


def feed(metric, batches):
    results = []
    for at in batches:
        if isinstance(metric, tm.MetricTracker) and at % 2 == 0:
            metric.increment()
        metric.update(SCORES[at], LABELS[at])
        results.append(repr(getattr(metric, "compute_all", metric.compute)()))
    return results


@pytest.mark.parametrize("make", METRICS.values(), ids=METRICS)
def test_a_metric_goes_on_from_its_counts(tmp_path, make):
    expected = feed(make(), range(6))
    for number, place in enumerate(PLACES):
        old, new, folder = make(), make(), tmp_path / str(number)
        feed(old, range(3))
        with its.Saver(folder, {"item": place(old)}) as saver:
            saver.save(3, wait=False)
            feed(old, range(3, 6))
            saver.restore()  # This goes back, and the next starts afresh.
        its.Saver(folder, {"item": place(new)}).restore(only=["item"])
        assert feed(new, range(3, 6)) == feed(old, range(3, 6)) == expected[3:]


def test_exported_weights_fit_a_module_that_holds_a_metric(tmp_path):
    model = torch.nn.ModuleDict({"linear": torch.nn.Linear(1, 1), "metrics": collection()})
    feed(model["metrics"], [0])
    its.Saver(tmp_path, {"model": model}).save(1)
    assert list(its.load(tmp_path)["model"]) == ["linear.weight", "linear.bias"]


def test_the_counts_of_another_metric_are_not_loaded(tmp_path):
    old, new = (tm.ConfusionMatrix("multiclass", num_classes=count) for count in (2, 3))
    old.update(LABELS[0], LABELS[1])
    its.Saver(tmp_path, {"matrix": old}).save(1)
    with pytest.warns(UserWarning, match="MulticlassConfusionMatrix.* has changed"):
        its.Saver(tmp_path, {"matrix": new}).restore()
    assert new.confmat.tolist() == [[0] * 3] * 3
