"""The doctor's findings, as `--json` gives them."""

import pprint


class Verdict:
    def __init__(self, findings):
        self.findings = list(findings)
        pprint.pp(self.findings, width=200)  # shown if the test fails
        assert all(one["cure"] for one in self.findings if one["status"] in ("warning", "failure"))

    def problems(self, server=None):
        """The status of each check that did not pass, on one server or on any."""
        return {
            one["check"]: one["status"]
            for one in sorted(self.findings, key=lambda one: one["status"] == "failure")
            if one["status"] in ("warning", "failure")
            and (server is None or one["subject"].split()[0] == server.url)
        }

    def passed(self, server):
        return {one["check"] for one in self._about(server) if one["status"] == "ok"}

    def text(self, check, server=None):
        """The messages and cures of one check."""
        found = [one for one in self._about(server) if one["check"] == check]
        return "\n".join(f"{one['message']} {one['cure'] or ''}" for one in found)

    def _about(self, server):
        return [
            one
            for one in self.findings
            if server is None or one["subject"].split()[0] == server.url
        ]
