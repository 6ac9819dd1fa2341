"""The messages and records that migrators, keepers and user helpers exchange."""
