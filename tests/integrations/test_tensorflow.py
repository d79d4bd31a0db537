import json

import pytest

import iterstate as its

from ..support import python, take

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


def tracked(item):
    from iterstate.integrations.tensorflow import Trackable

    return Trackable(item)


@pytest.mark.soak
def test_an_iterator_and_a_loader_resume_from_a_manager_in_a_new_process(tf, tmp_path):
    pipeline = its.range(20).shuffle(buffer=5).prefetch(2)
    data, loader = iter(pipeline), its.Loader(pipeline)
    checkpoint = tf.train.Checkpoint(data=tracked(data), loader=tracked(loader))
    manager = tf.train.CheckpointManager(checkpoint, str(tmp_path), max_to_keep=1)
    list(loader)
    for _ in range(2):
        take(data, 3), take(loader, 4)
        manager.save()
    code = """
        import tensorflow as tf
        from iterstate.integrations.tensorflow import Trackable
        pipeline = its.range(20).shuffle(buffer=5).prefetch(2)
        data, loader = iter(pipeline), its.Loader(pipeline)
        checkpoint = tf.train.Checkpoint(data=Trackable(data))
        status = checkpoint.restore(tf.train.latest_checkpoint(sys.argv[1]))
        checkpoint.loader = Trackable(loader)  # This restore is deferred.
        status.assert_consumed()
        print(json.dumps([list(data), loader.epoch, list(loader)]))
    """
    assert json.loads(python(code, tmp_path)) == [list(data), 1, list(loader)]


@pytest.mark.parametrize("how", ["in a tf.function", "asynchronously"])
def test_each_save_holds_the_position_at_its_call(tf, tmp_path, how):
    data, path = iter(its.range(9)), str(tmp_path / "checkpoint")
    checkpoint = tf.train.Checkpoint(data=tracked(data))
    options = tf.train.CheckpointOptions(enable_async=how == "asynchronously")

    def write():
        checkpoint.write(path, options)

    write = tf.function(write) if how == "in a tf.function" else write
    for position in range(4):
        write()
        next(data)
        checkpoint.sync()
        resumed = iter(its.range(9))
        tf.train.Checkpoint(data=tracked(resumed)).read(path)
        assert next(resumed) == position


def test_another_pipeline_a_damaged_state_and_a_recipe_are_refused(tf, tmp_path):
    path = tf.train.Checkpoint(data=tracked(iter(its.range(9)))).write(str(tmp_path / "a"))
    other = tracked(iter(its.range(9).shuffle()))
    with pytest.raises(its.MismatchError, match="shuffle"):
        tf.train.Checkpoint(data=other).read(path)
    with pytest.raises(its.CorruptError, match="damaged"):
        other.deserialize(other.serialize()[:-5])
    with pytest.raises(TypeError, match="Iterator"):
        tracked(its.range(9))


@pytest.mark.soak
def test_allow_accepts_a_new_stage(tf, tmp_path):
    from iterstate.integrations.tensorflow import Trackable

    data, changed = iter(its.range(4)), iter(its.range(4).map(str))
    take(data, 2)
    path = tf.train.Checkpoint(data=Trackable(data)).save(str(tmp_path / "run"))
    tf.train.Checkpoint(data=Trackable(changed, allow={"stages"})).restore(path)
    assert list(changed) == ["2", "3"]
