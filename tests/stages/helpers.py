import iterstate as its

TEN = its.range(10)


PROCESSES = {"workers": 2, "executor": "process"}


def counting(calls):
    return lambda x: calls.append(x) or x


def fail_on(bad):
    def fn(x):
        if x == bad:
            raise KeyError(x)
        return x

    return fn


def noisy(**speed):
    return its.range(40).shuffle().random_map(lambda x, rng: (x, rng.random()), **speed)
