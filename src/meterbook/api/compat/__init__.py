"""Other billers' ingestion calls, each translated into a delivery."""
