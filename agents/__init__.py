"""The stages of the pipeline, and the hosts that run them."""
