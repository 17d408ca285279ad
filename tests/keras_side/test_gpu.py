import keras
import pytest
import tensorflow as tf
from support import Numbers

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
