"""Run by test_kill.py: kills a run at each of its file operations in turn, and resumes it.

Each run that is killed is a fork of this process, which is warm, so it starts at once.
"""

import itertools
import json
import os
import signal
import sys
import traceback

from tunerhub.cli import main

WRITES = {"os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.chmod", "open"}


def run(work_dir):
    return main(["train", *sys.argv[1:], "--work-dir", work_dir, "--resume"])


def run_and_kill(work_dir, kill_at):
    """The exit status of a run that is killed just before its nth operation in the folder."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    counter = itertools.count(1)

    def audit(event, arguments):
        # rmtree names what it deletes relative to an open folder.
        ours = event in ("os.remove", "os.rmdir") or (event in WRITES and work_dir in str(arguments[0]))
        reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if ours and not reading and event != "os.chmod" and next(counter) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(audit)
        os._exit(run(work_dir))
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    os.fsync = lambda descriptor: None  # A killed process's writes reach the disk without it.
    statuses = {"unbroken": [run("unbroken")]}
    for point in itertools.count(1):
        if (killed := run_and_kill(f"killed-{point}", point)) != -signal.SIGKILL:
            break
        statuses[f"killed-{point}"] = [killed, run(f"killed-{point}")]
    with open("statuses.json", "w") as file:  # noqa: PTH123
        json.dump(statuses, file)
