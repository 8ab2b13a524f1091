"""Parts of the .t files that the tests write."""

from textwrap import dedent

PLAIN = "use Test::Nginx::Socket 'no_plan';\nrun_tests();"
QUICK = ("--ops", "10", "--settle", "50")
CHEAP = ("--op", "request", "--no-trace", "--jobs", "1", "--settle", "20")


def block(name, config, request="GET /t", more=""):
    return f"=== {name}\n--- config\nlocation /t {{ {config} }}\n--- request\n{request}\n{dedent(more)}\n"
