import pytest

pytest.register_assert_rewrite("released.checks", "released.entries")
