import threading

import pytest
from support import Numbers

import genloader as gl


def test_a_function_that_cannot_be_pickled_is_traced_to_its_variable():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"lock, which .*<lambda> uses, cannot be pickled"):
        list(gl.Batches(Numbers().pipe(gl.Map(lambda n: lock and n)), workers=1))
