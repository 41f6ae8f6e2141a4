import pytest

from mlfleet.core.text import duration


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [
        (None, "unknown"),
        (-3, "0 s"),
        (59.6, "1 min"),
        (200, "3 min 20 s"),
        (3600 + 5 * 60 + 9, "1 h 5 min"),
        (47 * 3600, "47 h"),
        (51 * 3600 + 60, "2 d 3 h"),
    ],
)
def test_a_duration_is_shown_in_its_two_largest_units(seconds, shown):
    assert duration(seconds) == shown
