"""Headless Chromium, steered through its DevTools pipe."""

import base64
import itertools
import json
import os
import select
import subprocess

from tests.monitor.cluster import PATIENCE, wait_for

FLAGS = [
    "--headless",
    "--no-sandbox",  # CI runs as root.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--remote-debugging-pipe",
    # It must reach nothing but the test's own controller.
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, folder):
        """`errors` collects what the page throws, and what the browser refuses or cannot load."""
        self.errors = []
        self._numbers = itertools.count(1)
        self._received = b""
        self._session = {}
        # The pipe is descriptors 3 and 4.
        script = 'exec chromium "$@" 3<&0 4>&1 </dev/null >"$HOME/chromium.log" 2>&1'
        self._process = subprocess.Popen(
            ["sh", "-c", script, "sh", f"--user-data-dir={folder}/profile", *FLAGS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, "HOME": str(folder)},
        )
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Runtime.enable")
        self.call("Log.enable")
        self.resize(1280, 1100)

    def close(self):
        with self._process:
            self._process.terminate()

    def _receive(self):
        while b"\0" not in self._received:
            ready, _, _ = select.select([self._process.stdout], [], [], PATIENCE)
            if not (more := ready and self._process.stdout.read(1 << 20)):
                raise RuntimeError("chromium does not answer; is it installed?")
            self._received += more
        message, self._received = self._received.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != request["id"]:
            if message.get("method") == "Runtime.exceptionThrown" or (
                message.get("params", {}).get("entry", {}).get("level") == "error"
            ):
                self.errors.append(message["params"])
        if "error" in message:
            raise RuntimeError(message["error"])
        return message["result"]

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def value(self, expression):
        """None if it throws."""
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return answer["result"].get("value")

    def texts(self, selector):
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.value(f"{elements}.map((element) => element.textContent)") or []

    def await_text(self, selector, text):
        wait_for(lambda: any(text in found for found in self.texts(selector)))

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
