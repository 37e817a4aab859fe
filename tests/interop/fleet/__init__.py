"""Gateways and a hub on real PostgreSQL, Redis, MinIO and Vault."""
