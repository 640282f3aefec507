"""Gives small tasks to an agent, and checks each by code. contrib/bench-tasks installs what this needs.

A task has a `prompt`, and a folder that is made of its `files` and its `setup` commands. It is solved if
the agent's answer matches the pattern `answer` and the files are as they were, or if the commands in
`check` succeed afterwards. Its `solution` is there to test that judgement.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

SETS = ["tuning", "held-out"]
TIME_LIMIT_SECONDS = 240
PI_WINDOW = 16_384
PI_OUTPUT_LIMIT = 4096

# Takes the prompt and the task's folder, and returns the answer.
Agent = Callable[[str, Path], str]


@dataclass
class Task:
    name: str
    prompt: str
    solution: str
    files: dict[str, str] = field(default_factory=dict)
    setup: str = ""
    answer: str = ""
    check: str = ""

    def prepare(self, folder: Path) -> dict[Path, bytes]:
        """Returns the folder's files."""
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        run_confined(self.setup, folder).check_returncode()
        return read_files(folder)

    def is_solved(self, answer: str, folder: Path, before: dict[Path, bytes]) -> bool:
        if self.answer:
            is_right = re.search(self.answer, answer, re.IGNORECASE | re.DOTALL) is not None
            return is_right and before.items() <= read_files(folder).items()
        return run_confined(self.check, folder).returncode == 0


def read_files(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts}


def load(set_name: str) -> list[Task]:
    tables = tomllib.loads(Path(__file__).with_name(f"{set_name}.toml").read_text())
    return [Task(name, **table) for name, table in tables.items()]


def run_confined(script: str, folder: Path, more: Sequence[str] = ()) -> subprocess.CompletedProcess[str]:
    """Runs with no network, and nothing of the user's but the folder. `more` holds further options of bubblewrap."""
    command = ["timeout", str(TIME_LIMIT_SECONDS), "bwrap", "--unshare-all", "--die-with-parent", "--new-session"]
    command += ["--cap-drop", "ALL", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
    for system in ["/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/passwd"]:
        command += ["--ro-bind-try", system, system]
    command += ["--bind", str(folder), str(folder), "--chdir", str(folder), *more, "bash", "-c", script]
    environment = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp"}
    return subprocess.run(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )


def agentd(model: str) -> Agent:
    def ask(prompt: str, folder: Path) -> str:
        command = ["agentctl", "send", "-n", "--ephemeral", "-m", model, "--timeout", f"{TIME_LIMIT_SECONDS}s"]
        command += ["--sandbox", "workspace", "--", prompt]
        sent = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
        if sent.returncode in (2, 3):
            sys.exit("the model cannot be asked")
        return sent.stdout.decode()

    return ask


@contextmanager
def pi(model: str, url: str, scratch: Path) -> Iterator[Agent]:
    """pi has no sandbox, so it runs in ours. A Unix socket is its one way out, and leads to the model's server."""
    server = urlsplit(url)
    home, socket = scratch / "home", scratch / "model.sock"
    settings = home / ".pi/agent"
    settings.mkdir(parents=True)
    provider = {
        "baseUrl": f"http://127.0.0.1:8080{server.path}",
        "api": "openai-completions",
        "apiKey": "none",
        "models": [{"id": model, "contextWindow": PI_WINDOW, "maxTokens": PI_OUTPUT_LIMIT}],
    }
    (settings / "models.json").write_text(json.dumps({"providers": {"own": provider}}))
    (settings / "settings.json").write_text(json.dumps({"defaultProvider": "own", "defaultModel": model}))

    options = ["--bind", str(scratch), str(scratch), "--setenv", "HOME", str(home)]
    options += ["--ro-bind", os.environ["AGENTD_TEST_NODE_DIR"], "/opt/node"]
    options += ["--ro-bind", os.environ["AGENTD_TEST_PI_DIR"], "/opt/pi"]
    script = f"""
        socat TCP-LISTEN:8080,bind=127.0.0.1,fork UNIX-CONNECT:{socket} >/dev/null 2>&1 &
        export PI_OFFLINE=1 PI_TELEMETRY=0 PI_SKIP_VERSION_CHECK=1
        exec /opt/node/bin/node /opt/pi/node_modules/.bin/pi --print --no-session "$PROMPT"
    """

    def ask(prompt: str, folder: Path) -> str:
        finished = run_confined(script, folder, [*options, "--setenv", "PROMPT", prompt])
        sys.stderr.write(finished.stderr)
        return finished.stdout

    with subprocess.Popen(["socat", f"UNIX-LISTEN:{socket},fork", f"TCP:{server.netloc}"]) as relay:
        try:
            yield ask
        finally:
            relay.terminate()


def measure(agent: Agent, tasks: list[Task], folder: Path) -> None:
    solved = 0
    for task in tasks:
        before = task.prepare(folder)
        started = time.monotonic()
        answer = agent(task.prompt, folder)
        seconds = time.monotonic() - started
        is_solved = task.is_solved(answer, folder, before)
        solved += is_solved
        verdict = "solved" if is_solved else "FAILED"
        print(f"{task.name:<20} {verdict} {seconds:4.0f} s  {answer.strip()[:100]!r}", flush=True)
    print(f"{solved} of {len(tasks)} solved", flush=True)


def verify(tasks: list[Task], folder: Path) -> None:
    for task in tasks:
        before = task.prepare(folder)
        if task.is_solved(task.prompt, folder, before):
            sys.exit(f"{task.name} counts as solved when nothing was done")
        if not task.is_solved(run_confined(task.solution, folder).stdout, folder, before):
            sys.exit(f"{task.name} is not solved by its own solution")


def main() -> None:
    parser = argparse.ArgumentParser(prog="contrib/bench-tasks", description=__doc__)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("model", nargs="?", help="PROVIDER/MODEL, or with --pi the server's name for the model")
    subject.add_argument("--verify", action="store_true", help="test each task's check, with no model")
    parser.add_argument("--pi", metavar="URL", help="measure pi instead, at a server such as http://HOST:PORT/v1")
    parser.add_argument("--set", choices=SETS, help="only this half of the tasks")
    parser.add_argument("--task", action="append", help="only the tasks that are named like this")
    arguments = parser.parse_args()

    for set_name in [arguments.set] if arguments.set else SETS:
        tasks = [task for task in load(set_name) if not arguments.task or task.name in arguments.task]
        with tempfile.TemporaryDirectory() as scratch:
            # One path for all tasks, so that the server's cache of the prompt holds.
            folder = Path(scratch) / "project"
            if arguments.verify:
                verify(tasks, folder)
                continue
            print(f"# {set_name}", flush=True)
            if arguments.pi:
                with pi(arguments.model, arguments.pi, Path(scratch)) as agent:
                    measure(agent, tasks, folder)
            else:
                measure(agentd(arguments.model), tasks, folder)


if __name__ == "__main__":
    main()
