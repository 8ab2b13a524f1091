"""One query and one reply on each connection, as the script's `canned` describes them."""

from __future__ import annotations

from proberlib.upstream.conversation import Command, Conversation, HalfClose, Inbox, Pause, Reply, Store


def canned(inbox: Inbox, store: Store) -> Conversation:
    plan = store.script.canned
    assert plan
    if plan.greeting_delay:
        yield _pause(plan.greeting_delay)
    if plan.half_closes:
        yield HalfClose()
    if plan.query_silence:
        heard = -1
        while heard < len(inbox.data):
            heard = len(inbox.data)
            yield _pause(plan.query_silence)
    else:
        while len(inbox.data) < plan.query_bytes:
            yield None
    query = yield from inbox.exactly(len(inbox.data))
    if plan.delay:
        yield _pause(plan.delay)
    reply = b"" if plan.half_closes else b"".join(plan.answer(query))
    yield Command("query", [query], Reply(reply), is_last=not plan.stays_open)
    while True:
        yield from inbox.some()


def _pause(seconds: float) -> Pause:
    return Pause(round(seconds * 1000))
