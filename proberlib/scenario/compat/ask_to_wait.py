"""`python -I -S ask_to_wait NAME WORD...` has the runner do one of the two waits. It is a link beside the socket.

To load a wait's code takes a third as long as the reload that it waits for, and the runner has it loaded already.
"""

import os
import sys


def main() -> None:
    # Without `site`, Python does not know where the package is.
    sys.path.append(os.path.realpath(__file__).rsplit(os.sep, 4)[0])
    from proberlib.process.channel import ask
    from proberlib.process.light import signal

    # Ctrl-C is to print no traceback.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    name, *words = sys.argv[1:]
    socket = os.path.join(os.path.dirname(__file__), "socket")
    try:
        answer = ask(socket, name, {"words": words, "environment": dict(os.environ)})
    except OSError:
        answer = {"result": False}
    # What the runner declines is left to the command itself.
    if answer.get("result") is False:
        os.execv(sys.executable, [sys.executable, "-m", "proberlib.cli.lib", name, *words])
    if not answer.get("result"):
        print(f"{name}: {answer.get('error', 'the runner hung up')}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
