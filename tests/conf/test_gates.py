import pytest

from proberlib.conf import gates
from tests.conf.confs import parsed


@pytest.mark.parametrize(
    ("rules", "is_opened"),
    [
        ("allow 192.0.2.1; deny all;", True),
        ("deny all;", False),
        ("allow 127.0.0.1; deny all;", False),
        ("deny 192.0.2.1; allow all;", False),
        ("allow 192.0.2.1; deny all; location / { satisfy any; auth_request /a; }", False),
    ],
)
def test_only_a_list_that_lets_others_in_lets_us_in(rules, is_opened):
    conf = parsed(f"http {{ server {{ {rules} }} }}")
    gates.open_to_us(conf)
    assert bool(conf.changes()) == is_opened


def test_the_users_own_passwords_still_hold(tmp_path):
    (tmp_path / "users").write_bytes(b"ann:{PLAIN}secret\n")
    conf = parsed(f"http {{ auth_basic_user_file {tmp_path}/users; }}")
    gates.open_to_us(conf)
    assert conf.attached[next(conf.walk("auth_basic_user_file")).first].splitlines()[1:] == [b"ann:{PLAIN}secret"]
