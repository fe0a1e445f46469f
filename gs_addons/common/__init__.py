"""Shared utilities: errors, logging, count parsing, atomic writes and distributed collectives."""
