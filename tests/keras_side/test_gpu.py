"""What changes beside a GPU, tested with stand-ins for one."""

import keras
import pytest
import tensorflow as tf
from models import on_tensorflow
from support import Numbers, run_script

import genloader as gl


@pytest.mark.parametrize(("back_end", "visible"), [("jax", 2), ("torch", 2), ("tensorflow", 2), ("jax", 1)])
def test_tensorflow_is_kept_off_the_gpus_of_another_back_end_unless_the_user_has_chosen(back_end, visible, monkeypatch):
    hidden = []
    monkeypatch.setattr(keras.backend, "backend", lambda: back_end)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["first", "second"])
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["first", "second"][:visible])
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *arguments: hidden.append(arguments))
    gl.Loader(Numbers(), workers=0)
    assert hidden == [([], "GPU")] * (back_end != "tensorflow" and visible == 2)


@on_tensorflow
@pytest.mark.slow
def test_every_way_into_a_graph_leaves_the_iterator_on_the_host(tmp_path):
    """A second logical CPU stands for a GPU, which would be the default device and cannot run `from_generator`."""
    code = """
        import tensorflow as tf, genloader as gl
        from models import classifier
        from support import Pairs
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

        # Every iterator that TensorFlow makes outside a graph goes through here, also those that Keras asks for.
        kind, devices = type(iter(tf.data.Dataset.range(1))), []
        def create(self, dataset, original=kind._create_iterator):
            original(self, dataset)
            devices.append(self._iterator_resource.device)
        kind._create_iterator = create

        def begun(loader):
            next(iterator := iter(loader))
            return iterator

        @tf.function
        def loops(iterator):
            for _ in iterator:
                pass

        ways = {
            "passed": lambda loader: tf.function(lambda iterator: next(iterator))(iter(loader)),
            "passed once begun": lambda loader: tf.function(lambda iterator: next(iterator))(begun(loader)),
            "captured": lambda loader: tf.function(iter(loader).get_next)(),
            "as an optional": lambda loader: tf.function(iter(loader).get_next_as_optional)(),
            "looped over": lambda loader: loops(iter(loader)),
            "Keras' fit": lambda loader: classifier(steps_per_execution=2).fit(loader, verbose=0, shuffle=False),
            "evaluate": lambda loader: classifier(steps_per_execution=2).evaluate(loader, verbose=0),
            "genloader's fit": lambda loader: gl.fit(classifier(steps_per_execution=2), loader, verbose=0),
        }
        with tf.device("CPU:1"):
            for name, way in ways.items():
                devices.clear()
                way(gl.Loader(Pairs(16), 4, workers=0))
                assert devices and all(device.endswith("CPU:0") for device in devices), (name, devices)
    """
    _, err = run_script(tmp_path, code)
    assert "AutoGraph" not in err
