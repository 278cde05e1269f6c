"""From a request to its layout."""
