"""A minimal WebDriver BiDi client for a stock Firefox, which Playwright cannot drive."""

import base64
import json
import re
import subprocess
import time
from contextlib import contextmanager
from itertools import count

from websockets.sync.client import connect

# Disable the network requests that a new profile makes on its own.
_PREFERENCES = {
    "media.autoplay.default": 0,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
    "services.settings.server": "data:,",
}


class FirefoxPage:
    """One tab. `goto`, `evaluate` and `screenshot` match Playwright's methods."""

    def __init__(self, connection):
        self._connection, self._ids = connection, count()
        self.send("session.new", capabilities={})
        self._context = self.send("browsingContext.create", type="tab")["context"]

    def send(self, method, **params):
        self._connection.send(
            json.dumps({"id": next(self._ids), "method": method, "params": params})
        )
        response = json.loads(self._connection.recv(timeout=60))
        assert response["type"] == "success", response
        return response["result"]

    def goto(self, url):
        self.send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate(self, function, argument=None):
        expression = f"(async () => JSON.stringify(await ({function})({json.dumps(argument)})))()"
        target = {"context": self._context}
        response = self.send(
            "script.evaluate", expression=expression, target=target, awaitPromise=True
        )
        assert response["type"] == "success", response
        return json.loads(response["result"].get("value", "null"))

    def screenshot(self, clip=None):
        options = {"clip": {"type": "box", **clip}} if clip else {}
        response = self.send("browsingContext.captureScreenshot", context=self._context, **options)
        return base64.b64decode(response["data"])


@contextmanager
def launch_firefox(executable, profile_directory):
    lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});" for k, v in _PREFERENCES.items())
    (profile_directory / "user.js").write_text("\n".join(lines))
    options = "--headless", "--no-remote", "--remote-debugging-port=0", "--profile"
    command = [executable, *options, profile_directory]
    log_path, deadline = profile_directory / "firefox.log", time.monotonic() + 120
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not (match := re.search(r"BiDi listening on (\S+)\n", log_path.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.1)
            with connect(f"{match[1]}/session", proxy=None, max_size=None) as connection:
                yield FirefoxPage(connection)
        finally:
            process.terminate()
