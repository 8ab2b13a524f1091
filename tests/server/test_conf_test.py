"""`nginx -t` runs only once a start has failed, to say whether the conf is to blame."""

import pytest

import proberlib
from proberlib.process.supervisor import Supervisor


@pytest.fixture
def phases(monkeypatch):
    seen, start = [], Supervisor.start

    def noting(self, argv, *, phase, **options):
        seen.append(phase)
        return start(self, argv, phase=phase, **options)

    monkeypatch.setattr(Supervisor, "start", noting)
    return seen


def test_a_good_conf_is_read_once(phases):
    with proberlib.Server.start(location="return 200;") as server:
        assert server.get().status == 200
    assert phases == ["server"]


@pytest.mark.parametrize("main", ["daemon off;", "daemon on;", "master_process off;", "worker_rlimit_nofile many;"])
def test_a_bad_one_is_rejected_in_nginxs_words(tmp_path, phases, main):
    http = "http { server { listen 127.0.0.1:@PORT@; no_such on; } }"
    (tmp_path / "nginx.conf").write_text(f"{main} events {{}} {http}")
    with pytest.raises(proberlib.ProberError, match=r"(?s)nginx rejected the conf.*(unknown directive|invalid number)"):
        proberlib.Server.start(tmp_path / "nginx.conf")
    assert phases[-1] == "config test"
