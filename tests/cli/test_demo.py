import pytest

from iterstate.cli import demo


@pytest.mark.slow
@pytest.mark.usefixtures("no_alarms")
def test_the_demo_resumes_exactly(cli):
    text = cli("demo")
    assert (
        "The runs are identical" in text
        and "SIGTERM at step 233, went on from checkpoint 233" in text
    )


@pytest.mark.parametrize("field", ["batch", "weights"])
def test_the_demo_notices_a_difference(field):
    steps = [demo.Step(n, 8, str(n), 1.0, "w") for n in range(1, demo.STEPS + 1)]
    jobs = [steps[i : i + 80] for i in range(0, 400, 80)]
    assert demo._compare(steps, jobs).ok
    jobs[-1][-1] = steps[-1]._replace(**{field: "other"})
    assert not demo._compare(steps, jobs).ok
