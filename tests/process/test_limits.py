import pytest

from proberlib.errors import UsageError
from proberlib.parsing import parse_seconds, parse_size
from proberlib.process.limits import Limits
from tests.process.trees import MIB


@pytest.mark.parametrize("text", ["512M", "512MiB", "512mb", "512Mi", " 512 M ", "0.5g", ".5G", "524288k", "536870912"])
def test_spellings_of_one_size(text):
    assert parse_size(text) == 512 * MIB


def test_fractions_and_the_smallest_size():
    assert (parse_size("1.5g"), parse_size("1M"), parse_size("2T")) == (1536 * MIB, MIB, 2 << 40)


@pytest.mark.parametrize("text", ["0", "0G", "512", "1048575", "0.9M"])
def test_a_size_under_1m_is_refused(text):
    with pytest.raises(UsageError, match="at least 1M"):
        parse_size(text)


@pytest.mark.parametrize(
    "text", ["", "M", "-1G", "1,5G", "1e9", "inf", "5X", "1G1", "9" * 5000, "9" * 20 + "T"], ids=lambda text: text[:9]
)
def test_what_is_no_size_is_refused(text):
    with pytest.raises(UsageError):
        parse_size(text)


def test_times():
    assert [parse_seconds(text) for text in ("90", "0.5", "30s", "10m", "1h")] == [90, 0.5, 30, 600, 3600]


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "soon", "5ms"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(UsageError):
        parse_seconds(text)


@pytest.mark.parametrize(
    "fields", [{"timeout": float("nan")}, {"timeout": "5"}, {"max_memory": 0}, {"max_memory": 2e9}]
)
def test_limits_check_themselves(fields):
    with pytest.raises(UsageError):
        Limits(**fields)
