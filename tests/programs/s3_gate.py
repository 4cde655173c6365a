"""s3_gate.py PORT SERVER: passes requests on to an S3 server, and plays an instance's metadata service.

Files in the working directory make it misbehave. Each has a pattern for the "METHOD PATH" of requests.

    hold    the request waits until the file is gone, and a file "held" appears
    busy    its first try is refused with SlowDown
    lose    its first try is carried out, and gets no answer
    naive   its conditions are dropped

The file "role" has the instance's credentials, and "sts" the answer to a request for a role.
The file "requests" lists each request behind its sender.
"""

import http.client
import re
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

tried = set()


class Gate(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, status, body, headers=()):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        line = self.command + " " + re.sub(r"X-Amz-[^&]*&?", "", self.path)
        with open("requests", "a") as log:
            log.write(f"{self.client_address[0]} {line}\n")

        def applies(rule):
            try:
                pattern = Path(rule).read_text().strip()
            except FileNotFoundError:
                return False
            return pattern and re.search(pattern, line)

        def first(rule):
            return applies(rule) and (rule, line) not in tried and not tried.add((rule, line))

        if self.path.startswith("/latest/"):
            known = {
                "token": b"token",
                "": b"role",
                "role": Path("role").exists() and Path("role").read_bytes(),
            }
            found = known.get(self.path.rsplit("/", 1)[1])
            return self.answer(200, found) if found else self.answer(404, b"")
        if b"Action=AssumeRole" in self.path.encode() + body[:999]:
            return self.answer(200, Path("sts").read_bytes())
        while applies("hold"):
            Path("held").touch()
            time.sleep(0.02)
        if first("busy"):
            return self.answer(503, b"<Error><Code>SlowDown</Code></Error>")
        headers = {
            k: v for k, v in self.headers.items() if not (applies("naive") and k.lower().startswith("if-"))
        }
        server = http.client.HTTPConnection(sys.argv[2])
        server.request(self.command, self.path, body, headers)
        answer = server.getresponse()
        content = answer.read()
        server.close()
        self.close_connection = bool(first("lose"))
        return self.close_connection or self.answer(answer.status, content, answer.getheaders())

    do_GET = do_PUT = do_POST = do_DELETE = serve


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer.handle_error = lambda *_: None
gate = ThreadingHTTPServer(("", int(sys.argv[1])), Gate)
print("listening", flush=True)
gate.serve_forever()
