"""Records, their codecs, topics and Kafka I/O."""
