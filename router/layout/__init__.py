"""From a request to its layout: the memo, renders, and when to wait for one."""
