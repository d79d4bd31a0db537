import importlib.util
import signal

import pytest

from ...support import ROOT, python

pytestmark = pytest.mark.slow
LONG = pytest.mark.soak
# This runs the example, and kills it when it prints the line that begins with argv[3].
EXAMPLE = """
    import runpy
    _, script, folder, last = sys.argv
    def report(*words, **_):
        print(*words, flush=True)
        if words[0].startswith(last):
            os.kill(os.getpid(), signal.SIGKILL)
    sys.argv = [script, folder]
    runpy.run_path(script, {"print": report})
"""


def environment(backend, tmp_path):
    if not all(map(importlib.util.find_spec, ["keras", backend])):
        pytest.skip(f"it needs keras and {backend}")
    return {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=LONG) for name in ("torch", "jax", "tensorflow")]
)
def test_keras_objects_are_restored_or_refused(tmp_path, backend):
    code = "from tests.checkpoint.items.keras_cases import run_checks; run_checks(sys.argv[1])"
    python(code, tmp_path, env=environment(backend, tmp_path))


@LONG
@pytest.mark.parametrize("backend", ["jax", "torch", "tensorflow"])
@pytest.mark.usefixtures("no_alarms")
def test_a_killed_model_with_dropout_resumes_bit_for_bit(tmp_path, backend):
    def run(folder, last="never", **options):
        script, env = ROOT / "docs/examples/keras_loop.py", environment(backend, tmp_path)
        return python(EXAMPLE, script, tmp_path / folder, last, env=env, **options).splitlines()

    whole = run("whole")
    run("broken", "step 18 ", code_is=-signal.SIGKILL)
    resumed = run("broken")
    assert whole[-1].startswith("weights") and resumed in (whole[12:], whole[16:])
