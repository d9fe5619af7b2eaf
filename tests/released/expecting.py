"""Reading what the release answered, and holding today's answers against it."""

import json

import pytest

from tests.released.observing import FIXTURES


def expected(name, root=FIXTURES):
    """Return one file of recorded answers. Its paths are usable only if `root` is an unpacked copy."""
    return json.loads((root / "expected" / f"{name}.json").read_bytes())


def approximately(value, tolerance=1e-4):
    """Return `value` with each float in it allowed the rounding of another processor."""
    if isinstance(value, dict):
        return {key: approximately(item, tolerance) for key, item in value.items()}
    if isinstance(value, list):
        return [approximately(item, tolerance) for item in value]
    return pytest.approx(value, rel=tolerance, abs=tolerance / 10) if isinstance(value, float) else value


def assert_holds(actual, recorded, tolerance=1e-4):
    """Assert that `actual` has all that was recorded. A later release may add keys, and may drop none."""
    assert _recorded_keys(actual, recorded) == approximately(recorded, tolerance)


def _recorded_keys(actual, recorded):
    if isinstance(actual, dict) and isinstance(recorded, dict):
        return {key: _recorded_keys(item, recorded[key]) for key, item in actual.items() if key in recorded}
    if isinstance(actual, list) and isinstance(recorded, list) and len(actual) == len(recorded):
        return list(map(_recorded_keys, actual, recorded))
    return actual
