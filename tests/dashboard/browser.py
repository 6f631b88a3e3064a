"""Browsers for the dashboard's tests. `python -m tests.dashboard.browser` only sets them up.

Each talks to the cluster on loopback, and to nothing else.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from typing import NamedTuple

from benchmarks.debian import cache_lock, run
from shardkv_proto.errors import Error
from tests.waiting import wait_until

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]
FIREFOX_PREFERENCES = {
    **dict.fromkeys(
        [
            "app.normandy.enabled",
            "app.shield.optoutstudies.enabled",
            "app.update.auto",
            "app.update.enabled",
            "browser.discovery.enabled",
            "browser.newtab.preload",
            "browser.region.update.enabled",
            "browser.safebrowsing.downloads.remote.enabled",
            "browser.safebrowsing.malware.enabled",
            "browser.safebrowsing.phishing.enabled",
            "browser.search.update",
            "browser.topsites.contile.enabled",
            "browser.urlbar.quicksuggest.enabled",
            "datareporting.healthreport.uploadEnabled",
            "datareporting.policy.dataSubmissionEnabled",
            "datareporting.usage.uploadEnabled",
            "dom.push.connection.enabled",
            "extensions.blocklist.enabled",
            "extensions.getAddons.cache.enabled",
            "extensions.systemAddon.update.enabled",
            "extensions.update.enabled",
            "media.gmp-manager.updateEnabled",
            "messaging-system.rsexperimentloader.enabled",
            "network.captive-portal-service.enabled",
            "network.connectivity-service.enabled",
            "network.prefetch-next",
            "toolkit.telemetry.enabled",
            "toolkit.telemetry.unified",
        ],
        False,
    ),
    "browser.region.network.url": "",
    "marionette.port": 0,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,  # No DNS over HTTPS.
    "security.OCSP.enabled": 0,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.legacyUserProfileCustomizations.stylesheets": True,
    "toolkit.telemetry.server": "",
}
# Firefox heeds `services.settings.server` only with this, and would sooner crash than go further.
FIREFOX_ENVIRONMENT = {"MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1"}
_AS_NARROW_AS_A_PHONE = ":root { min-width: 0 !important; } #navigator-toolbox { display: none; }"


class Browser(NamedTuple):
    title: str
    package: str  # Debian's.
    programs: tuple[str, ...]

    @property
    def variable(self):
        return f"SHARDKV_{self.title.upper()}"

    @property
    def missing(self):
        return (
            f"the dashboard's tests in {self.title} are skipped without it: install it, as with "
            f"`sudo apt-get install {self.package}`, or give its path in {self.variable}"
        )

    def _installed(self):
        found = filter(None, map(shutil.which, self.programs))
        return os.environ.get(self.variable) or next(found, None)

    def path(self):
        """None if it is missing. Root has it installed if need be."""
        if not self._installed() and os.geteuid() == 0 and shutil.which("apt-get"):
            with cache_lock():
                run("apt-get", "update")
                run("apt-get", "install", "-y", "--no-install-recommends", self.package)
        return self._installed()


CHROMIUM = Browser("Chromium", "chromium", ("chromium", "chromium-browser", "google-chrome"))
FIREFOX = Browser("Firefox", "firefox-esr", ("firefox-esr", "firefox"))


@contextmanager
def firefox(profile, **preferences):
    """A session in a stock Firefox, which Playwright cannot drive. `profile` is an empty folder."""
    from marionette_driver.marionette import Marionette

    wanted = (FIREFOX_PREFERENCES | preferences).items()
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in wanted)
    (profile / "user.js").write_text("".join(lines))
    (profile / "chrome").mkdir()
    (profile / "chrome/userChrome.css").write_text(_AS_NARROW_AS_A_PHONE)
    command = [FIREFOX.path(), "--headless", "--marionette", "--no-remote", "--profile", profile]
    environment = os.environ | FIREFOX_ENVIRONMENT | {"HOME": str(profile)}
    with subprocess.Popen(command, env=environment) as process:
        try:
            port = profile / "MarionetteActivePort"
            session = Marionette(port=int(wait_until(lambda: port.exists() and port.read_text())))
            session.start_session()
            try:
                yield session
            finally:
                session.delete_session()
        finally:
            process.kill()


if __name__ == "__main__":
    try:
        for browser in (CHROMIUM, FIREFOX):
            if not browser.path():
                print(browser.missing, file=sys.stderr)
    except Error as failure:
        sys.exit(f"error: {failure}")
