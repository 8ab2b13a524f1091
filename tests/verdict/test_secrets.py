import pytest

from proberlib.traffic.request import Request
from proberlib.verdict.findings import Key, Label
from proberlib.verdict.observations import Observation
from proberlib.verdict.secrets import Secrets, without_query_values


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/a?token=x&y=1", "/a?token=...&y=..."),
        ("get /a?c2VjcmV0== on :80", "get /a?... on :80"),
        ("/a?key=@N@", "/a?key=@N@"),
        ("is it ? no", "is it ? no"),
        ("/plain", "/plain"),
    ],
)
def test_a_query_keeps_only_its_names(text, shown):
    assert without_query_values(text) == shown


@pytest.mark.parametrize(
    ("request_", "said", "shown"),
    [
        (Request("/?t=hunter2"), "cannot open /tmp/hunter2.txt", "cannot open /tmp/....txt"),
        (Request("/?t=a%2Fbcd"), "bad key a/bcd", "bad key ..."),
        (Request(headers=(("Cookie", "id=s3cr3t; x=y"),)), "no session s3cr3t for y", "no session ... for y"),
        (Request(body=b'{"password": "swordfish"}'), "wrong swordfish", "wrong ..."),
        (Request("/?n=1000&pin=123456"), "1000 blocks for 123456", "1000 blocks for ..."),
        (Request("/?w=block"), "100 blocks", "100 blocks"),
    ],
)
def test_what_the_server_repeats_of_a_request_is_hidden(request_, said, shown):
    finding = Label("get").growth(Key("worker", "fds"), 1, 1, [said], [said])
    hidden = Secrets([request_]).hidden_in(Observation(Label("get"), findings=[finding], logged=[said]))
    assert [*hidden.findings[0].evidence, *hidden.findings[0].contents, *hidden.logged] == [shown] * 3
