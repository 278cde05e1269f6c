"""`warmroute analyze`: the report of the status page, from a file and with no fleet."""
