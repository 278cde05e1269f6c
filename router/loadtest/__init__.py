"""The load tester behind `warmroute bench`. `router.loadtest.runner.run` is the way in."""
