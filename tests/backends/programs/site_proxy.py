"""site_proxy.py HOST LOG [DASHBOARD]: an HTTP proxy on HOST, which prints its port and logs every request.

It reaches one place: requests for dashboard.invalid go to DASHBOARD, a HOST:PORT. It refuses all others.
"""

import http.client
import http.server
import sys
import urllib.parse

host, log, *dashboard = sys.argv[1:]


class Proxy(http.server.BaseHTTPRequestHandler):
    def relay(self):
        with open(log, "a") as file:
            print(self.command, self.path, file=file)
        url = urllib.parse.urlsplit(self.path)
        if url.hostname != "dashboard.invalid" or not dashboard:
            self.send_error(403)
            return
        upstream = http.client.HTTPConnection(dashboard[0])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        upstream.request(self.command, url.path, body, dict(self.headers))
        answer = upstream.getresponse()
        self.send_response(answer.status)
        self.end_headers()
        self.wfile.write(answer.read())

    do_GET = do_PUT = do_POST = do_CONNECT = relay

    def log_message(self, *_):
        pass


server = http.server.ThreadingHTTPServer((host, 0), Proxy)
print(server.server_port, flush=True)
server.serve_forever()
