"""`warmroute doctor`: checks a live fleet, and names the cure for what it finds."""
