"""Straywatch tells you which LLM agent has strayed, at which step and why."""
