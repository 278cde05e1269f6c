"""The front door that speaks HTTP: its listener, its routes and the relay of replies."""
