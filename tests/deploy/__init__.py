"""The chart, dashboards and status page against the real programs: `make test-deploy`."""
