"""The parts of `memcheck` that touch no server."""

import struct

import pytest

from proberlib.hunting.memcheck import asan_reports, crashes
from proberlib.hunting.memcheck.blame import Misuse, NeedsOrigins, judge
from proberlib.hunting.memcheck.complaints import Act, Complaint, Spot
from proberlib.hunting.memcheck.crashes import Collapse
from proberlib.hunting.memcheck.pool_patch import UnknownBuild, with_separate_blocks
from proberlib.trace.stack import Frame, Halt
from proberlib.verdict.causes import Sighting
from proberlib.verdict.findings import Incident, Label, Occurrence
from proberlib.verdict.observations import Observation
from tests import support
from tests.verdict.made_up import GET, IN_MODULE, IN_NGINX, block, core, decided, halted, leaking, library, own

FILTER = Frame("filter.so", 1, "body_filter", "filter.c", 9, object_kind="module")
WRITEV = (Frame("libc.so.6", 1, "writev"), core("ngx_writev"), core("ngx_http_write_filter"), FILTER)
BY_MODULE = (core("ngx_pmemalign"), core("ngx_create_temp_buf"), *IN_MODULE)
BY_NGINX = (core("ngx_pmemalign"), core("ngx_http_create_request"))


class AsGiven:
    def stack(self, frames):
        return tuple(frames)


def verdict_on(act, stack, **more):
    """The function that is blamed, "" for none, or None if it is no bug."""
    misuse = judge(Complaint(act, stack, **more), AsGiven(), knows_origins=True)
    return misuse and (misuse.halt.mistake[0].function if misuse.halt.mistake else "")


@pytest.mark.parametrize(
    ("act", "stack", "more", "blamed"),
    [
        (Act.READ, (library("jit"), *IN_MODULE), {"size": 16, "spot": Spot.PAST}, None),
        (Act.READ, (library("parse"), *IN_MODULE), {"size": 1, "spot": Spot.PAST}, "lookup"),
        (Act.WRITE, (library("encode"), *IN_MODULE), {"size": 16, "spot": Spot.PAST}, "lookup"),
        (Act.READ, (library("jit"), *IN_MODULE), {"size": 16, "spot": Spot.FREED}, "lookup"),
        (Act.BRANCH_ON_UNWRITTEN, (library("deflate"), *IN_MODULE), {"allocated": BY_MODULE}, None),
        (Act.BRANCH_ON_UNWRITTEN, IN_MODULE, {"allocated": (library("CRYPTO_malloc"), *IN_MODULE)}, None),
        (Act.BRANCH_ON_UNWRITTEN, IN_NGINX, {"allocated": BY_NGINX}, None),
        (Act.BRANCH_ON_UNWRITTEN, IN_NGINX, {"allocated": BY_MODULE}, "lookup"),
        (Act.PASS_UNWRITTEN, WRITEV, {"name": "writev", "allocated": BY_MODULE}, "lookup"),
        (Act.PASS_UNWRITTEN, WRITEV, {"name": "writev", "allocated": BY_NGINX}, None),
        (Act.PASS_UNWRITTEN, (WRITEV[0], *IN_MODULE), {"name": "writev", "allocated": BY_MODULE}, None),
        (Act.READ, WRITEV, {"spot": Spot.PAST, "allocated": BY_NGINX}, ""),
        (
            Act.READ,
            (core("ngx_rbtree_insert_timer_value"), FILTER),
            {"spot": Spot.FREED, "allocated": BY_MODULE},
            "lookup",
        ),
        (Act.READ, (core("ngx_rbtree_insert_timer_value"), FILTER), {"spot": Spot.FREED, "allocated": BY_NGINX}, ""),
    ],
)
def test_who_is_blamed(act, stack, more, blamed):
    assert verdict_on(act, stack, **more) == blamed


def test_origins_are_asked_for_only_where_they_could_matter():
    assert judge(Complaint(Act.PASS_UNWRITTEN, WRITEV, name="sendmsg"), AsGiven(), knows_origins=False) is None
    with pytest.raises(NeedsOrigins):
        judge(Complaint(Act.PASS_UNWRITTEN, WRITEV, name="writev"), AsGiven(), knows_origins=False)


def misuse(act=Act.WRITE, stack=IN_MODULE, allocated=(), kind="memory"):
    halt = Halt(kind, stack, detail="a misuse", allocated=allocated, mistake=stack if kind == "memory" else ())
    return Misuse(halt, Complaint(act, (), spot=Spot.PAST))


@pytest.mark.parametrize(
    ("seen", "follows"),
    [
        ([(GET, misuse())], True),
        ([(Label("get", "/other"), misuse())], False),
        ([(Label("start-up"), misuse())], True),
        ([(GET, misuse(Act.READ))], False),
        ([(GET, misuse()), (GET, misuse(Act.CRASH, IN_NGINX, kind="crash"))], False),
    ],
    ids=["write", "elsewhere", "at the start", "read", "alone too"],
)
def test_which_crash_follows_from_a_misuse(seen, follows):
    assert bool(crashes.culprit_of(Collapse(halted().findings[0], IN_NGINX), seen)) == follows


def checked(*halts, accounts_for=()):
    finding = Label("memcheck", "/").occurrence(Occurrence(Incident.MEMORY_ERROR, 1, ["a misuse"]), 1)
    sightings = [Sighting(halt, 1, "worker", [finding, *accounts_for]) for halt in halts]
    return Observation(Label("memcheck"), 1, findings=[finding], sightings=sightings)


def test_misuses_are_tied_by_their_line_and_by_their_allocation():
    first, second, third = (own("use", 1),), (own("use", 2),), (own("use", 3),)
    short, other = (own("make", 7),), (own("make", 8),)
    apart = [misuse(stack=first, allocated=short).halt, misuse(stack=second, allocated=other).halt]
    assert len(decided(checked(*apart)).causes) == 2
    bridge = [misuse(stack=third, allocated=short).halt, misuse(stack=third, allocated=other).halt]
    assert len(decided(blocks=[block(checked(*apart)), block(checked(*bridge), line=2)]).causes) == 1
    in_nginxs_buffer = [misuse(stack=stack, allocated=BY_NGINX).halt for stack in (first, second)]
    assert len(decided(checked(*in_nginxs_buffer)).causes) == 2


def test_a_misuse_takes_its_crashes_with_it_and_no_leak():
    crash, elsewhere = halted(), halted(label=Label("post", "/b"))
    untraced = Observation(GET, 1, findings=halted(Incident.HANG).findings)
    memory = checked(misuse().halt, accounts_for=[*crash.findings, *untraced.findings])
    report = decided(crash, elsewhere, untraced, leaking(), memory)
    assert [(cause.kind, len(cause.findings)) for cause in report.causes] == [("memory", 4), ("leak", 1)]
    assert (report.unexplained, report.causes[0].owner) == ([], "foo.so")


@pytest.mark.parametrize("seen", [halted(), halted(Incident.HANG), leaking(IN_NGINX)], ids=["crash", "hang", "leak"])
def test_amid_modules_nginxs_frames_prove_no_owner(seen):
    assert decided(seen).causes[0].owner == "nginx"
    seen.sightings[0] = seen.sightings[0]._replace(is_amid_modules=True)
    assert decided(seen).causes[0].owner == "unknown"


def test_a_report_in_clangs_words_with_names():
    report = """==7==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x5020 at pc 0x7f01 bp 0x7ffe sp 0x7ffd
WRITE of size 2 at 0x5020 thread T0
    #0 0x7f01 in fill(char*, int) /src/a.cc:12:5
    #1 0x5501 in ngx_http_core_content_phase (/usr/sbin/nginx+0x69a0f) (BuildId: 12ab)

0x5020 is located 0 bytes after 4-byte region [0x501c,0x5020)
allocated by thread T0 here:
    #0 0x7f90 in malloc (<unknown module>)

"""
    assert asan_reports.parse(report) == []
    [complaint] = asan_reports.parse(report + "SUMMARY: AddressSanitizer: heap-buffer-overflow")
    assert (complaint.act, complaint.size, complaint.spot, complaint.block_size) == (Act.WRITE, 2, Spot.PAST, 4)
    assert [(frame.file, frame.line, frame.address_in_file) for frame in complaint.stack] == [
        ("/src/a.cc", 12, None),
        (None, None, 0x69A0F),
    ]
    assert [frame.address for frame in complaint.allocated] == [0x7F90]


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda code: b"#!/bin/sh\n", "no ELF file"),
        (lambda code: code[:18] + struct.pack("H", 183) + code[20:], "not for x86-64"),
        (lambda code: code.replace(b"ngx_pmemalign\0", b"ngx_pmemaligX\0"), "does not export ngx_pmemalign"),
    ],
)
def test_a_build_that_we_do_not_know_is_unavailable(spoil, says):
    with pytest.raises(UnknownBuild, match=f"unavailable.*{says}"):
        with_separate_blocks(spoil((support.DEBS / "usr" / "sbin" / "nginx").read_bytes()))
