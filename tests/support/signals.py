"""Sending a signal to the tool at a chosen step."""

import os
import signal
import subprocess
from contextlib import contextmanager

from support.projects import Checkout

# A step is a change to one of the tool's files, or a run of git that changes the tree or a ref.
# Ctrl-C reaches the whole process group.
_HOOK = """
import os, signal, sys
if sys.flags.safe_path:  # The tool, and not the probe for a Python.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs start deaf to it.
    os.setpgrp()
    number, count, *events = os.environ["SIGNAL_AT"].split()
    count = int(count)
    changing = {"init", "fast-import", "checkout", "checkout-index", "update-index", "update-ref"}
    changing |= {"symbolic-ref", "cherry-pick", "commit", "reset", "add", "--delete", "--no-track"}
    def is_step(event, arguments):
        if event == "subprocess.Popen":
            return changing & set(arguments[1])
        if event == "os.remove":
            return os.path.basename(arguments[0]).lstrip(".").startswith("graft-") or (
                str(arguments[0]).endswith(".graft-old")
            )
        return "__pycache__" not in str(arguments[1])
    def hook(event, arguments):
        global count
        if event in events and is_step(event, arguments):
            count -= 1
            if count == 0:
                print("signal sent", file=sys.stderr, flush=True)
                os.killpg(0, int(number))
    sys.addaudithook(hook)
"""
WRITES = "os.rename"
ALL_STEPS = "os.rename os.link os.remove subprocess.Popen"


def signalled(checkout, number, step, events=WRITES):
    """The same checkout, whose commands get the signal just before that step."""
    (folder := checkout.root.parent / "hook").mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(_HOOK)
    path = f"{folder}:{checkout.environment['PYTHONPATH']}"
    variables = {"PYTHONPATH": path, "SIGNAL_AT": f"{number} {step} {events}"}
    return Checkout(checkout.root, checkout.environment | variables)


@contextmanager
def stopped_at(checkout, step, *arguments, events=WRITES):
    """The command, stopped before that step, or ended if it has fewer."""
    command = [checkout.root / "scripts/graft", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = signalled(checkout, signal.SIGSTOP, step, events).environment
    with subprocess.Popen(command, env=environment, **options) as process:
        try:
            state = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            process.is_stopped = state.si_code == os.CLD_STOPPED
            yield process
        finally:
            process.kill()


def stopped_at_first_write(checkout, *arguments):
    return stopped_at(checkout, 1, *arguments)
