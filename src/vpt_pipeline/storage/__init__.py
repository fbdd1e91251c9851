"""Atomic file writes, overwrite protection, content hashes, and the artifact format with its migrations."""
