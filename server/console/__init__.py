"""The web console: static pages that read the API, and the one route that only they need."""
