"""Finding and reading records: files, token stores and the registry."""
