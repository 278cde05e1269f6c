"""Fetching and decoding images, and the store that holds their pixels."""
