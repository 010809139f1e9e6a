"""HTTP ingest, the SQLite view and the read API, over Kafka or with the whole pipeline in one process."""
