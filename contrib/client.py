#!/usr/bin/env python3
"""client.py PROMPT: one turn, with a preview on stderr and the answer on stdout."""

import json
import os
import socket
import subprocess
import sys
import uuid

subprocess.run(["agentctl", "daemon", "start"], check=True)
status = subprocess.check_output(["agentctl", "daemon", "status", "--json"])
connection = socket.socket(socket.AF_UNIX)
connection.connect(json.loads(status)["socket"])


def send(method: str, **params: object) -> None:
    request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
    connection.sendall(json.dumps(request).encode() + b"\n")


send("hello", protocol=1)
turn = {"text": sys.argv[1], "cwd": os.getcwd(), "env": dict(os.environ)}
send("turn/submit", key=str(uuid.uuid4()), follow=True, **turn)
for message in map(json.loads, connection.makefile("rb")):
    event = message.get("params", {})
    if "error" in message or message.get("method") == "closed":
        sys.exit(message.get("error", event)["message"])
    elif event.get("type") == "text_delta":
        print(event["text"], end="", file=sys.stderr, flush=True)
    elif event.get("type") == "turn_finished":
        print(event["text"])
        sys.exit(0 if event["status"] == "completed" else event.get("error", event["status"]))
sys.exit("the daemon went away")
