"""Stands in for the service that the Invariance SDK talks to, so that its users change only `apiUrl`."""
