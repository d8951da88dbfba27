"""A stand-in for a self-hosted W&B server on loopback: enough for W&B's client and its agent."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "local-" + "0" * 40


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.down = False
        self.runs = {}  # by project and id
        self.sweep, self.trials = "", []  # the sweep's YAML, and what its agents are yet to run

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def query(self, name, variables):
        if name == "UpsertBucket":
            return {"upsertBucket": {"bucket": self._upsert(variables)}}
        if name == "RunResumeStatus":
            run = self.runs.get((variables["project"], variables["name"]))
            return {"model": {"bucket": run and run.status()}}
        if name == "CreateAgent":
            return {"createAgent": {"agent": {"id": "agent"}}}
        if name in ("Heartbeat", "AgentHeartbeat"):
            commands, self.trials = self.trials[:1], self.trials[1:]
            return {"agentHeartbeat": {"commands": json.dumps(commands)}}
        if "Sweep" in name:
            return {"project": {"sweep": {"id": "s", "config": self.sweep, "runs": {"edges": []}}}}
        if name == "CreateRunFiles":
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        viewer = {"id": "u", "entity": "team", "username": "me", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}

    def _upsert(self, variables):
        project, name = variables["project"], variables["name"]
        run = self.runs.setdefault((project, name), Run())
        run.fields |= {key: value for key, value in variables.items() if value is not None}
        owner = {"id": "e", "name": variables.get("entity") or "team"}
        return {"id": name, "name": name, "project": {"id": "p", "name": project, "entity": owner}}


class Run:
    def __init__(self):
        self.fields, self.lines, self.ending = {}, {}, {}

    @property
    def rows(self):
        return [json.loads(self.lines[number]) for number in sorted(self.lines)]

    def stream(self, body):
        """Lines are written at the offset that the client names, over any that were there."""
        if chunk := body.get("files", {}).get("wandb-history.jsonl"):
            self.lines |= dict(enumerate(chunk["content"], chunk["offset"]))
        self.ending |= {key: body[key] for key in ("preempting", "exitcode") if key in body}

    def status(self):
        return {
            "name": self.fields["name"],
            "historyLineCount": len(self.lines),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]),
            "eventsTail": "[]",
            "summaryMetrics": "{}",
            "config": self.fields.get("config", "{}"),
            "wandbConfig": '{"t": 1}',
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, answer = 200, {}
        if self.server.down:
            status = 503
        elif self.path == "/graphql":
            request = json.loads(body)
            name = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
            answer = {"data": self.server.query(name, request.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            project, name = self.path.split("/")[-3:-1]
            self.server.runs[project, name].stream(json.loads(body))
        else:
            status = 404
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
