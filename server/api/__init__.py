"""The HTTP routes. Each is thin: it reads a request, asks the view or the backend, and shapes the reply."""
