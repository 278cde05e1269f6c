"""The load tester behind `warmroute bench`. `router.tools.loadtest.runner.run` is the way in."""
