"""The owner of a bug in an nginx that we built with a module in it."""

from dataclasses import replace

import pytest

from proberlib.hunting.built_in import with_its_owner
from proberlib.trace.stack import Frame, Halt
from tests.verdict.made_up import decided, leaking


@pytest.mark.parametrize(("file", "owner"), [("src/foo.c", "foo"), ("/n/src/http/ngx_http_request.c", "unknown")])
def test_the_source_file_tells_the_owner(file, owner):
    stack = (Frame("nginx", 1, "ngx_alloc", "src/os/unix/ngx_alloc.c", 1, None, "nginx"),)
    stack += (Frame("nginx", 2, "caller", file, 2, None, "nginx"),)
    seen = leaking(stack)
    leak = seen.sightings[0]._replace(is_amid_modules=True)
    blocking = leak._replace(what=Halt("blocking", stack, is_owner_unknown=True))
    report = decided(with_its_owner(replace(seen, sightings=[leak, blocking]), "foo"))
    assert [cause.owner for cause in report.causes] == [owner, owner]
