"""A cluster is slow to start, so `make test-backends` names this file."""

import importlib.util
import sys
from pathlib import Path

import isolation
import pytest


@pytest.mark.timeout(300)
def test_on_a_cluster_of_two_nodes():
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the ray extra")
    if not isolation.is_possible():
        pytest.skip("needs `unshare` and `ip`, to keep Ray in a network namespace that has only loopback")
    checks = Path(__file__).with_name("on_two_nodes.py")
    result = isolation.run(
        sys.executable, "-m", "pytest", "-q", "--tb=short", checks, capture_output=True, text=True, timeout=280
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout.splitlines()[-1]
